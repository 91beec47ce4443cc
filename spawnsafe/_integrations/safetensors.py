"""safetensors: its writers are native."""

from spawnsafe._project.reimport.libraries import register_writer

register_writer("safetensors.torch", "save_file")
register_writer("safetensors.numpy", "save_file")
