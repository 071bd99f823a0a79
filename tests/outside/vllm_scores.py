"""Run with vLLM's interpreter: `vllm_scores.py MODEL IDS_JSON` prints each token's log-probability."""

import json
import os
import sys

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    ids = json.loads(sys.argv[2])
    engine = LLM(sys.argv[1], enforce_eager=True, max_model_len=256, dtype="bfloat16", skip_tokenizer_init=True)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = engine.generate({"prompt_token_ids": ids}, sampling)
    scores = [step[token].logprob for step, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    print("\nscores:", json.dumps(scores))
