"""Finding, fitting and running nsys."""

# In a process that nsys records, this names a library in nsys's own folder.
INJECTION_VARIABLE = "NVTX_INJECTION64_PATH"
