"""A fuzzer of whole programs, which compares the device with the CPU. `make fuzz` runs it."""
