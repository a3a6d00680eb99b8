task: local_generation
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
doc_to_text: text
output_type: generate_until
doc_to_target: " {{answer}}"
generation_kwargs:
  until: [".", ",", ";", "!", "\n"]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
