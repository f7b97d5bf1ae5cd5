"""PTX to machine code. An older driver would reject the PTX of a newer toolkit, but not this."""


def link_cubin(ptx: str, architecture: int) -> bytes:
    from cuda.bindings import nvjitlink

    options, code = [f"-arch=sm_{architecture}", "-lineinfo"], ptx.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        error.add_note(log.decode(errors="replace"))
        raise
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
