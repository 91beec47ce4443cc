"""soundfile: an audio file open for reading is opened again, at its frame."""

from __future__ import annotations

from typing import Any

import soundfile

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._project.reimport.libraries import register_writer, writes_by_mode

# A file without a header is opened with these.
_RAW_SETTINGS = ("samplerate", "channels", "subtype", "endian", "format")


@reopening.reopens(soundfile.SoundFile, subclasses=True)
def _sound(sound: Any, converter: Converter) -> Call | None:
    if sound.closed:
        return None
    if sound.mode != "r":
        raise Unsendable("written-handle")
    path = reopening.same_file(reopening.path_of_name(sound.name, converter))
    options = {name: getattr(sound, name) for name in _RAW_SETTINGS if sound.format == "RAW"}
    opened = Call(reopening.construct, type(sound), soundfile.SoundFile, (path,), options)
    return Call(reopening.at_position, opened, sound.tell())


register_writer("soundfile", "SoundFile.__init__", writes_by_mode)
