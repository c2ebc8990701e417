# RoboTwin's own settings. Give the empty ones after --overrides.
policy_name: evoscene_client
task_name: null
task_config: null
ckpt_setting: evoscene  # Only names the results folder: the server decides which policy runs.
seed: 0
instruction_type: unseen

# Where `evoscene-policy serve` listens. An API key is read from EVOSCENE_API_KEY.
host: 127.0.0.1
port: 8006
