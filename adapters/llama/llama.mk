# make llama [GGUF=model.gguf] [ARGS="TOKENS THREADS PROMPT"]
#     generate text with llama.cpp and nextok, then time whole generations with and without nextok
#
# Unless they are given, llama.cpp (LLAMA_PREFIX) comes from conda-forge, and the model is written
# from SmolLM2-135M-Instruct.

.PHONY: llama

GGUF ?= $(BUILD)/smollm2-135m-instruct.gguf

llama: $(LLAMA_PREFIX)/include/llama.h $(GGUF) $(VENV)/.tools
	$(IN_VENV) cmake -S . -B $(BUILD)/llama-adapter -DNEXTOK_CUDA=OFF \
		-DNEXTOK_LLAMA_PREFIX=$(abspath $(LLAMA_PREFIX))
	$(IN_VENV) cmake --build $(BUILD)/llama-adapter --parallel $(JOBS) --target llama-generate
	$(BUILD)/llama-adapter/adapters/llama/llama-generate $(GGUF) $(ARGS)

$(BUILD)/smollm2-135m-instruct.gguf: | $(VENV)/.extra-llama
	mkdir -p $(@D)
	$(VENV_PYTHON) adapters/llama/write_gguf.py $@
