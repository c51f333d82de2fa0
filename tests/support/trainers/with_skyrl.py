"""Calls the generator as SkyRL's trainer does, has SkyRL check the output, and writes it."""

import asyncio
import json
import sys
from pathlib import Path

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.train.config import SamplingParams
from skyrl.train.generators.utils import concatenate_generator_outputs, prepare_generator_input
from skyrl.train.utils.trainer_utils import validate_generator_output

from rollstream.pipeline.trainers.skyrl import Generator

rows, result = json.loads(Path("rows.json").read_text()), {}
client = RemoteInferenceClient(proxy_url=sys.argv[1], server_urls=sys.argv[1:], data_parallel_size=1)
sampling = get_sampling_params_for_backend("vllm", SamplingParams(temperature=0.7))
batch, _ = prepare_generator_input(rows, 2, sampling, "none", "train", 8)
for step_wise in (False, True):
    output = asyncio.run(Generator("run.toml", client, step_wise=step_wise).generate(batch))
    validate_generator_output(len(batch["prompts"]), output, step_wise, routes_expected=True)
    concatenate_generator_outputs([output], step_wise)
    names = ("prompt_token_ids", "response_ids", "loss_masks", "rewards", "stop_reasons")
    result["steps" if step_wise else "whole"] = {name: output[name] for name in names}
Path("result.json").write_text(json.dumps(result))
