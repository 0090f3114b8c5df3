"""Archives, made for one test."""

import io
import zipfile


def zipped(members, compression=zipfile.ZIP_STORED, after=b""):
    """A zip archive of these names and contents, as it is when appended to the bytes `after`."""
    file = io.BytesIO()
    file.write(after)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()
