/* {{ chip.name }} */
ENTRY(on_reset)

MEMORY
{
    FLASH (rx) : ORIGIN = {{ "%#010x" % flash_start }}, LENGTH = {{ chip.flash_bytes }}
    RAM (rw) : ORIGIN = {{ "%#010x" % ram_start }}, LENGTH = {{ chip.ram_bytes }}
}

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text .text.*) } > FLASH
    .rodata : { *(.rodata .rodata.*) . = ALIGN(4); } > FLASH

    /* The stack comes first, so that an overflow faults instead of corrupting data.
{% if chip.dtcm_bytes %}
       RAM starts with {{ chip.dtcm_bytes // 1024 }} KiB of DTCM, which holds the stack and then the model's arena.
{% endif %}
       Its size is the measured peak, plus a margin for code built with other options. */
    .stack (NOLOAD) :
    {
        . += {{ stack_bytes }};
        stack_top = .;
    } > RAM

    .bss (NOLOAD) :
    {
        zero_start = .;
        *(.bss.*_arena)
        arena_end = .;
        *(.bss .bss.* COMMON)
        . = ALIGN(4);
        zero_end = .;
    } > RAM

    .data :
    {
        data_start = .;
        *(.data .data.*)
        . = ALIGN(4);
        data_end = .;
    } > RAM AT > FLASH
    data_image = LOADADDR(.data);

    /DISCARD/ : { *(.ARM.exidx .ARM.exidx.* .ARM.extab .ARM.extab.*) }
}
