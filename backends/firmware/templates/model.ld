/* The standalone model, for emulation. Its sizes are checked against the board after linking. */
ENTRY({{ entry }})

SECTIONS
{
    .text {{ "%#x" % flash_start }} : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }

    /* The gap after the arena belongs to no section: the emulator keeps guard bytes there. */
    . = {{ "%#x" % ram_start }};
    .arena (NOLOAD) : { *(.bss.*_arena) }
    . = ALIGN(256) + 256;
    .data : { *(.data .data.*) }
    .bss (NOLOAD) : { *(.bss .bss.* COMMON) }

    /DISCARD/ : { *(.vectors) *(.ARM.exidx .ARM.exidx.* .ARM.extab .ARM.extab.*) }
}
