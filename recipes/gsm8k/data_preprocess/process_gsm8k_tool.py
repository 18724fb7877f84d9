"""As process_gsm8k, for the tool mode: the prompt asks for a check, and each row names the flow gsm8k_tool."""

from recipes.gsm8k.data_preprocess.process_gsm8k import main

if __name__ == "__main__":
    main(mode="tool")
