apiVersion: v2
name: prefrontal
description: An OpenAI-compatible front-end for the vLLM engine, made for models that reason and call tools
type: application
version: 0.1.0
appVersion: 0.1.0
