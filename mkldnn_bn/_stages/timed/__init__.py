"""The timed convolutions of each instruction set, which `routing` reads."""
