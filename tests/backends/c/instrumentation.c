/* Stubs for instrumentation hooks. Each clobbers every register that its convention allows. */

#include <stdint.h>

#define HOOK(name, body) \
    __asm__(".pushsection .text\n .global " name "\n .thumb_func\n" name ":\n" body "\n .popsection")
#define CLOBBER "movs r0, #1\n movs r1, #1\n movs r2, #1\n movs r3, #1\n mov r12, r0\n"

HOOK("__cyg_profile_func_enter", CLOBBER "bx lr");
HOOK("__cyg_profile_func_exit", CLOBBER "bx lr");
HOOK("__sanitizer_cov_trace_pc", CLOBBER "bx lr");
HOOK("__gnu_mcount_nc", "mov r12, lr\n pop {lr}\n bx r12"); /* the caller pushed its lr */
HOOK("__stack_chk_fail", "udf #0");
HOOK("__gcov_init", "bx lr");
HOOK("__gcov_exit", "bx lr");
HOOK("__gcov_merge_add", "bx lr");
HOOK("llvm_gcov_init", "bx lr");
HOOK("llvm_gcda_start_file", "bx lr");
HOOK("llvm_gcda_emit_function", "bx lr");
HOOK("llvm_gcda_emit_arcs", "bx lr");
HOOK("llvm_gcda_summary_info", "bx lr");
HOOK("llvm_gcda_end_file", "bx lr");

uintptr_t __stack_chk_guard = 0x5AFE57AC;
