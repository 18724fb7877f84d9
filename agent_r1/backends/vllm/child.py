"""The process of a `vllm serve` that a run started. Its standard input closes when the run ends."""

import threading

from agent_r1.services.child import end_with_the_run

if __name__ == "__main__":
    threading.Thread(target=end_with_the_run, daemon=True).start()
    from vllm.entrypoints.cli.main import main

    main()
