from openllm.cli import main

main()
