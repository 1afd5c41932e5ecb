"""`FastLoading` and `dataperf run --fast`: the kernels, and our transport and allocator in stock workers."""
