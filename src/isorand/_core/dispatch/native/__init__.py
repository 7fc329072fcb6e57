"""The dispatcher's native half, emitted as LLVM IR. It completes calls that hit the plan cache."""
