"""safetensors: its writers are native."""

from spawnsafe._project import native_writers

native_writers.register("safetensors.torch", "save_file")
native_writers.register("safetensors.numpy", "save_file")
