"""`text-gen-server run-batch`: answers a file in OpenAI's batch format, and resumes from its own output."""
