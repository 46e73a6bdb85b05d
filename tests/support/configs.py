"""Reading configs without the worker process, which would take seconds for each."""

from actors_engine.gpu.models.config.reading import read_config


def read_configs_in_this_process(patch):
    patch.setattr("actors_engine.server.checkpoint.reading.resolve_config", read_config)
