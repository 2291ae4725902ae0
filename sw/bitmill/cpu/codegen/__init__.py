"""Writing LLVM IR: values, functions, instruction sets, and linking them into a program."""
