use std::{collections::HashMap, fs, path::Path};

use clap::{CommandFactory, FromArgMatches};

use super::*;
use crate::flags::{Flags, unused};

/// Whatever variables are set.
fn command() -> Command {
    unused::add_to(Flags::command()).mut_args(|arg| arg.env(None))
}

fn translated(line: &str) -> Result<Translation, String> {
    translate(format!("launcher {line}").split(' ').map(OsString::from).collect(), &command())
}

/// All that the line sets.
fn settings(line: &str) -> String {
    let matches = command().try_get_matches_from(translated(line).unwrap().args).unwrap();
    format!("{:?}", Flags::from_arg_matches(&matches).unwrap())
}

/// Those of the flags in `text` that we lack.
fn not_ours(text: &str) -> Vec<&str> {
    let flags = text.split([' ', '=', '`']).filter(|word| word.starts_with("--"));
    flags.map(|flag| flag.trim_end_matches([',', '.'])).filter(|flag| !is_ours(flag, &command())).collect()
}

#[test]
fn their_command_lines_set_what_ours_do() {
    for (theirs, ours) in [
        (
            "serve o/m_1 --host 0.0.0.0 -tp 2 --max-model-len 8K --gpu-memory-utilization=0.9 --dtype half --enforce-eager",
            "--model-id o/m_1 --hostname 0.0.0.0 --num-shard 2 --max-total-tokens 8192 --cuda-memory-fraction 0.9 \
             --dtype float16 --cuda-graphs 0",
        ),
        (
            "--model m --max_model_len 25.6k --served_model_name=a_b --no-enable-prefix-caching -q awq_marlin \
             --cudagraph-capture-sizes 1 2 4 --allowed-origins [\"https://a.test\"] --watermark-delta -1",
            "--model-id m --max-total-tokens 25600 --served-model-name a_b --prefix-caching false --quantize awq \
             --cuda-graphs 1,2,4 --cors-allow-origin https://a.test --watermark-delta=-1",
        ),
        ("m --max-model-len -1 --dtype auto -pp 1 --tool-call-parser hermes -O3 -cc.mode=0 -p1", "--model-id m -p 1"),
        (
            "-hf o/m:Q4_K_M -c 4096 -np 4 -ngl 0 -a x,y --jinja -fa on -t -1",
            "--model-id o/m:Q4_K_M --max-batch-total-tokens 4096 --max-batch-size 4 --device cpu --served-model-name x y",
        ),
        ("-m m.gguf -c 0 -np -1 -ngl 99 -n -1 --no-mmap", "--model-id m.gguf"),
        ("m --max-num-seqs 256", "--model-id m --max-batch-size 256 --max-concurrent-requests 256"),
        ("m --max-num-seqs 256 --max-num-queued-reqs 9", "m --max-batch-size 256 --max-concurrent-requests 9"),
    ] {
        assert_eq!(settings(theirs), settings(ours), "{theirs}");
    }
    assert!(settings("m --max-batch-size 256").contains("max_concurrent_requests: 128"));
}

#[test]
fn each_ignored_flag_gets_a_warning_and_all_refusals_come_at_once() {
    let warnings = translated("m --jinja --no-enable-chunked-prefill --block-size 16 -pp 1").unwrap().warnings;
    assert_eq!(warnings.len(), 3);
    assert!(warnings[1].starts_with("Ignoring --no-enable-chunked-prefill: "));

    let flags = "-pp --temp --ssl-keyfile --hf-token --api-key --host --max-model-len --no-enforce-eager --model";
    let line = "m -pp 2 --temp 0 --ssl-keyfile k --hf-token=sesame --api-key sesame sesame2 --host db --max-model-len 1x \
                --no-enforce-eager --model";
    let refusal = translated(line).unwrap_err();
    assert!(refusal.lines().map(|line| line.split_whitespace().next().unwrap()).eq(flags.split(' ')), "{refusal}");
    assert!(!refusal.contains("sesame"));
}

#[test]
fn a_path_need_not_be_utf8() {
    let args = ["launcher".into(), OsStr::from_bytes(b"--model=caf\xe9").into()];
    assert_eq!(translate(args.into(), &command()).unwrap().args[1].as_bytes(), b"--model-id=caf\xe9");
}

#[test]
fn no_name_has_two_meanings_and_every_hint_names_flags_that_exist() {
    let mut seen = HashMap::new();
    for (name, action) in rows() {
        assert!(seen.insert(name, action).is_none(), "{name}");
        let (Action::Same(text)
        | Action::Converted(text, _)
        | Action::Sets(text)
        | Action::Ignored(text)
        | Action::Only(_, text)
        | Action::Refused(text)) = action;
        assert!(not_ours(text).is_empty(), "{name}: {text}");
        assert!(!is_ours(name, &command()) || text == name, "{name} hides one of ours");
    }
}

#[test]
fn the_manual_says_what_becomes_of_each_flag() {
    let manual = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/migrating.md")).unwrap();
    let table = |heading: &str| -> Vec<(&str, &str)> {
        let section = manual.split_once(heading).unwrap().1.split("\n#").next().unwrap();
        let cells = section.lines().filter_map(|line| line.strip_prefix("| ")?.rsplit_once(" | "));
        let flags = cells.flat_map(|(theirs, ours)| theirs.split('`').skip(1).step_by(2).map(move |it| (it, ours)));
        flags.collect()
    };
    let accepted = table("### Flags that are accepted");
    for (name, action) in rows() {
        if let Action::Same(ours) | Action::Converted(ours, _) | Action::Sets(ours) = action {
            let documented = accepted.iter().find(|(flag, _)| *flag == name).unwrap_or_else(|| panic!("{name}")).1;
            assert!(documented.starts_with(&format!("`{}`", ours.replace('=', " "))), "{name}: {documented}");
        }
    }
    for (heading, kind) in
        [("### Flags that are accepted", 0), ("### Flags that are ignored", 1), ("### Flags that are refused", 2)]
    {
        assert!(table(heading).len() > 20);
        for (name, ours) in table(heading) {
            let found = match action_for(name, false).unwrap_or_else(|| panic!("{name}")) {
                Action::Same(_) | Action::Converted(..) | Action::Sets(_) => 0,
                Action::Ignored(_) => 1,
                Action::Only(..) | Action::Refused(_) => 2,
            };
            assert!(found == kind && not_ours(ours).is_empty(), "{name}: {ours}");
        }
    }
}
