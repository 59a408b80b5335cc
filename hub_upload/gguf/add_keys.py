"""A program that copies a GGUF file and adds whole numbers to its metadata: `add_keys.py IN OUT KEY=NUMBER...`.

It runs with the `gguf` package of the user's llama.cpp, which polyvlm itself does not import.
"""

import sys

if __name__ == "__main__":
    import gguf
    from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

    source, target, *entries = sys.argv[1:]
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    pairs = (entry.split("=") for entry in entries)
    keys = {key: MetadataDetails(gguf.GGUFValueType.UINT32, int(number)) for key, number in pairs}
    copy_with_new_metadata(reader, writer, keys, [])
