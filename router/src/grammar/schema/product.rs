//! llguidance multiplies out the alternatives of the schemas that it joins, also those that rule each other out. A row
//! of `if`s on one tag would double its work with each. So that is done here first, and those are left out.

use serde_json::Value;

use super::{
    all_of, any_of,
    document::{Document, Work, list},
    facts::{ANY, DEPTH},
};

/// With fewer choices than this, the product is small anyway.
const MIN_CHOICES: usize = 4;
const MAX_COMBINATIONS: usize = 256;

/// Takes a schema that has been rewritten.
pub fn pruned(schema: Value, work: &Work) -> Result<Value, String> {
    // References stay unread here, which only leaves in more.
    let document = Document::new(&Value::Null);
    let mut open = vec![&schema];
    let (mut common, mut choices) = (Vec::new(), Vec::new());
    while let Some(part) = open.pop() {
        match (list(&part["allOf"]), list(&part["anyOf"])) {
            ([], []) => common.push(part),
            ([], options) => choices.push(options),
            (members, _) => open.extend(members.iter().rev()),
        }
    }
    if choices.len() < MIN_CHOICES {
        return Ok(schema);
    }
    let mut combinations = vec![Vec::new()];
    for options in choices {
        let mut longer = Vec::new();
        for chosen in &combinations {
            let known = [&common[..], chosen].concat();
            for option in options {
                work.spend(10 * known.len())?;
                if !document.are_disjoint(&known, &[option], ANY, DEPTH)? {
                    longer.push([&chosen[..], &[option]].concat());
                }
            }
            if longer.len() > MAX_COMBINATIONS {
                return Ok(schema.clone());
            }
        }
        combinations = longer;
    }
    let combinations = combinations.into_iter().map(|chosen| all_of(chosen.into_iter().cloned()));
    Ok(all_of(common.into_iter().cloned().chain([any_of(combinations)])))
}
