task: local_choices
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
doc_to_text: text
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list:
  - metric: acc
  - metric: acc_norm
