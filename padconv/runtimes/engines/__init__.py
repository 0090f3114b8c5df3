"""The engines that `--target` names, one file each. `process.EngineProcess` runs any of them."""
