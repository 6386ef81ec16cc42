# Builds {{ prefix }} with arm-none-eabi-gcc, into out/.
#
#   make library    out/lib{{ prefix }}.a, to link into your own program
{% if board %}
#   make firmware   out/firmware.elf and out/firmware.bin
{% endif %}
#
# The library must share your program's float ABI:
#   make library FLOAT="-mfloat-abi=hard -mfpu=auto"

CROSS ?= arm-none-eabi-
CPU ?= {{ cpu_flags | join(" ") }}
FLOAT ?= -mfloat-abi=soft
OPTIMIZE ?= -O2
OUT ?= out

FLAGS = $(CPU) $(FLOAT) $(OPTIMIZE) {{ c_flags | join(" ") }} $(EXTRA_FLAGS)
HEADERS = {{ headers | join(" ") }}
LIBRARY = $(patsubst %.c,$(OUT)/%.o,{{ library | join(" ") }})

.PHONY: all library {{ "firmware " if board }}clean FORCE
all: library{{ " firmware" if board }}
library: $(OUT)/lib{{ prefix }}.a

# Rewritten only when the options change, so that stale objects are rebuilt.
$(OUT)/options: FORCE
	@mkdir -p $(@D)
	@echo '$(CROSS) $(FLAGS)' | cmp -s - $@ || echo '$(CROSS) $(FLAGS)' > $@

$(OUT)/%.o: %.c $(HEADERS) $(OUT)/options
	@mkdir -p $(@D)
	$(CROSS)gcc $(FLAGS) -c $< -o $@

$(OUT)/lib{{ prefix }}.a: $(LIBRARY)
	$(CROSS)ar rcs $@ $^
{% if board %}

BOARD = $(patsubst %.c,$(OUT)/%.o,{{ board | join(" ") }})

firmware: $(OUT)/firmware.bin

$(OUT)/firmware.elf: $(BOARD) $(LIBRARY) board/firmware.ld
	$(CROSS)gcc $(FLAGS) -nostdlib -Wl,--gc-sections,--nmagic -T board/firmware.ld $(BOARD) $(LIBRARY) -lgcc -o $@

$(OUT)/firmware.bin: $(OUT)/firmware.elf
	$(CROSS)objcopy -O binary $< $@
{% endif %}

clean:
	rm -f $(OUT)/options $(LIBRARY) $(OUT)/lib{{ prefix }}.a{{ " $(BOARD) $(OUT)/firmware.elf $(OUT)/firmware.bin" if board }}
