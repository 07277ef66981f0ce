"""The GLM-5 model: config, modules, kernels, checkpoints and sampling."""
