# Teach a chat model a folder of documents, and get a file for llama.cpp.
#   openllm-space train --config examples/documents.yaml --data my-folder
base: HuggingFaceTB/SmolLM2-135M-Instruct
data: notes        # a folder as it lies; junk and secrets are set aside, and named
epochs: 3          # passes over it; or give steps or minutes
batch_size: 2      # small steps suit a small folder
accumulation: 1
also_gguf: true    # model/model.gguf, with a Modelfile for Ollama
# The anchor, which keeps what the model knew, and the learning rate are automatic.
