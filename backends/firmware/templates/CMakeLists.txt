# In your own project, whose compiler and options then apply:
#
#   add_subdirectory(path/to/this/directory {{ prefix }})
#   target_link_libraries(your_program PRIVATE {{ prefix }}_model)
#
# Standalone, with arm-none-eabi-gcc:
#
#   cmake -B out && cmake --build out

cmake_minimum_required(VERSION 3.21)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR AND NOT CMAKE_TOOLCHAIN_FILE)
  set(CMAKE_SYSTEM_NAME Generic)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CMAKE_C_COMPILER arm-none-eabi-gcc CACHE STRING "The C compiler")
  set(CMAKE_C_FLAGS_INIT "{{ (cpu_flags + c_flags) | join(" ") }} -O2")
endif()
project({{ prefix }}_model C)

add_library({{ prefix }}_model STATIC {{ library | join(" ") }})
target_include_directories({{ prefix }}_model INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features({{ prefix }}_model PUBLIC c_std_99)
# Unoptimised, the model needs several times the stack and time that its report states.
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options({{ prefix }}_model PRIVATE $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-O2>)
endif()
{% if board %}

if(PROJECT_IS_TOP_LEVEL)
  set(script "${CMAKE_CURRENT_SOURCE_DIR}/board/firmware.ld")
  add_executable(firmware {{ board | join(" ") }})
  set_target_properties(firmware PROPERTIES SUFFIX .elf LINK_DEPENDS "${script}")
  target_link_options(firmware PRIVATE -nostdlib LINKER:--gc-sections,--nmagic "-T${script}")
  target_link_libraries(firmware PRIVATE {{ prefix }}_model gcc)
  add_custom_command(TARGET firmware POST_BUILD
    COMMAND "${CMAKE_OBJCOPY}" -O binary firmware.elf firmware.bin VERBATIM)
endif()
{% endif %}
