//! `oneOf`, `not` and `if`, which ask that a value does not fit a schema.
//!
//! A grammar cannot negate. So each of them becomes a choice among ways to break the schema, such as leaving out a
//! property that it requires. The ways that are listed may be fewer than those that exist, but each surely breaks it.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{
    Rewriter, all_of, any_of,
    document::{entries, list},
    facts::{
        ANY, ARRAY, BOOLEAN, DEPTH, Facts, INTEGER, NUMBER, OBJECT, STRING, TYPES, Types, canonical, item_schemas,
        named_types, type_of,
    },
    pattern,
};

/// The engine multiplies out the ways to break each of the other members of a `oneOf`.
const MAX_COMBINATIONS: usize = 16;

impl<'a> Rewriter<'a> {
    pub(super) fn one_of(&mut self, parent: &'a Value, members: &'a [Value]) -> Result<Value, String> {
        let constants: HashSet<_> = members.iter().filter_map(|member| member.get("const")).map(canonical).collect();
        let rivals = if constants.len() == members.len() { &[] } else { members };
        let mut options = Vec::new();
        for (index, member) in members.iter().enumerate() {
            let (mut conditions, mut combinations) = (Vec::new(), 1);
            for (_, rival) in rivals.iter().enumerate().filter(|(other, _)| *other != index) {
                let mut ways = self.ways_to_break(rival, &[member, parent], DEPTH)?;
                ways.truncate(MAX_COMBINATIONS / combinations);
                let count = ways.len().max(1);
                let condition = any_of(ways);
                if condition != true && !conditions.contains(&condition) {
                    conditions.push(condition);
                    combinations *= count;
                }
            }
            conditions.insert(0, self.nested(member)?);
            options.push(self.intersection(conditions)?);
        }
        match any_of(options) {
            Value::Bool(false) => Err("no value is sure to fit only one member of a `oneOf`. Use `anyOf`".to_owned()),
            options => Ok(options),
        }
    }

    pub(super) fn not(&mut self, parent: &'a Value, schema: &'a Value) -> Result<Value, String> {
        let ways = self.ways_to_break(schema, &[parent], DEPTH)?;
        if ways.is_empty() && schema != true && entries(schema).next().is_some() {
            return Err("no value is sure to satisfy a `not`. Say what is allowed instead".to_owned());
        }
        Ok(any_of(ways))
    }

    pub(super) fn conditional(&mut self, parent: &'a Value) -> Result<Value, String> {
        let mut part = |keyword| parent.get(keyword).map_or(Ok(true.into()), |schema| self.nested(schema));
        let (condition, then, otherwise) = (part("if")?, part("then")?, part("else")?);
        let mut ways = self.ways_to_break(&parent["if"], &[parent], DEPTH)?;
        ways.truncate(MAX_COMBINATIONS);
        Ok(any_of([all_of([condition, then]), all_of([any_of(ways), otherwise])]))
    }

    /// Schemas, the most natural first. A value that fits all that is `known` and one of these does not fit `schema`.
    fn ways_to_break(&mut self, schema: &'a Value, known: &[&'a Value], depth: usize) -> Result<Vec<Value>, String> {
        if self.document.are_disjoint(known, &[schema], ANY, DEPTH)? {
            return Ok(vec![true.into()]);
        }
        let Some(depth) = depth.checked_sub(1) else { return Ok(Vec::new()) };
        let (facts, rival) = (self.document.facts(known)?, self.document.facts(&[schema])?);
        let mut ways = Vec::from_iter(of_types(facts.types(), rival.types()));
        let types = facts.types() & rival.types();
        if types & OBJECT != 0 {
            ways.extend(self.ways_for_objects(&rival, &facts, depth)?);
        }
        for &part in &rival.0 {
            if let Some(values) = super::facts::listed(part) {
                ways.extend(self.other_values(values, types));
            }
            ways.extend(past_bounds(part, types));
            if let Some(given) = part["pattern"].as_str().filter(|_| types & STRING != 0) {
                ways.extend(pattern::complement(given, &self.document.work).ok().map(string_of));
            }
            let (first, others) = item_schemas(part);
            if let Some(item) = first.first().or(others).filter(|_| types & ARRAY != 0) {
                let inner = self.ways_to_break(item, &facts.first_item(), depth)?;
                ways.extend(inner.iter().map(|way| json!({"type": "array", "minItems": 1, "prefixItems": [way]})));
            }
            if let Some(negated) = part.get("not") {
                ways.push(self.definitions.refer_to(negated));
            }
            for members in [list(&part["anyOf"]), list(&part["oneOf"])].into_iter().filter(|all| !all.is_empty()) {
                let mut each = Vec::new();
                for member in members {
                    let inner = self.ways_to_break(member, known, depth)?;
                    each.push(any_of(inner.into_iter().take(MAX_COMBINATIONS.div_ceil(members.len().pow(2)))));
                }
                ways.push(all_of(each));
            }
        }
        self.document.work.spend(ways.len())?;
        ways.retain(|way| way != false);
        Ok(ways)
    }

    fn ways_for_objects(&mut self, rival: &Facts<'a>, facts: &Facts<'a>, depth: usize) -> Result<Vec<Value>, String> {
        let with =
            |name: &str, value: Value| json!({"type": "object", "properties": {name: value}, "required": [name]});
        let (required, declared): (HashSet<_>, HashSet<_>) = (facts.required().collect(), facts.declared().collect());
        let lacking = rival.required().filter(|name| !required.contains(name));
        let mut ways: Vec<_> = lacking.map(|name| json!({"type": "object", "properties": {name: false}})).collect();
        for name in facts.declared() {
            let own = facts.property(name);
            let is_tag = self.document.facts(&own)?.values().is_some_and(|values| values.len() == 1);
            for schema in rival.property(name) {
                let inner = any_of(self.ways_to_break(schema, &own, depth)?);
                // A tag that has a default is optional in the schema, but readers need it to tell the members apart.
                if inner == true && is_tag && schema != false {
                    return Ok(vec![with(name, inner)]);
                }
                ways.extend((inner != false).then(|| with(name, inner)));
            }
        }
        // A property that nobody asked for is the last resort.
        let is_stuck = ways.is_empty();
        for name in rival.declared().filter(|name| !declared.contains(name) && (is_stuck || required.contains(name))) {
            for schema in rival.property(name) {
                let inner = any_of(self.ways_to_break(schema, &facts.property(name), depth)?);
                ways.extend((inner != false).then(|| with(name, inner)));
            }
        }
        Ok(ways)
    }

    /// For each of the `types` that some of the `values` have, what is left of it.
    fn other_values(&self, values: &[Value], types: Types) -> Vec<Value> {
        let types = types & values.iter().fold(0, |all, value| all | type_of(value));
        let mut ways = Vec::new();
        if types & BOOLEAN != 0 {
            ways.extend([true, false].iter().filter(|it| !values.contains(&json!(it))).map(|it| json!({"const": it})));
        }
        if types & STRING != 0 {
            let words: Vec<_> = values.iter().filter_map(Value::as_str).map(regex_syntax::escape).collect();
            let others = pattern::complement(&format!("^(?:{})$", words.join("|")), &self.document.work);
            ways.extend(others.ok().map(string_of));
        }
        if types & NUMBER != 0 {
            let mut numbers: Vec<_> = values.iter().filter_map(Value::as_f64).collect();
            numbers.sort_by(f64::total_cmp);
            let gap =
                |ends: &[f64]| json!({"type": "number", "exclusiveMinimum": ends[0], "exclusiveMaximum": ends[1]});
            ways.push(json!({"type": "number", "exclusiveMinimum": numbers.last()}));
            ways.push(json!({"type": "number", "exclusiveMaximum": numbers.first()}));
            ways.extend(numbers.windows(2).map(gap));
        }
        ways
    }
}

fn string_of(pattern: String) -> Value {
    json!({"type": "string", "pattern": pattern})
}

/// A value of one of the `possible` types that has none of those `taken`.
fn of_types(possible: Types, taken: Types) -> Option<Value> {
    let is_free = |types: Types| types & possible != 0 && types & taken == 0;
    // With both of them, the engine would double the alternatives at each intersection.
    let is_needed = |types: Types| is_free(types) && !(types == INTEGER && is_free(NUMBER));
    let names: Vec<_> = TYPES.iter().filter(|(_, types)| is_needed(*types)).map(|(name, _)| name).collect();
    (!names.is_empty()).then(|| json!({"type": names}))
}

fn past_bounds(schema: &Value, types: Types) -> impl Iterator<Item = Value> {
    const OPPOSITES: [(&str, &str, &str, i64); 8] = [
        ("number", "minimum", "exclusiveMaximum", 0),
        ("number", "maximum", "exclusiveMinimum", 0),
        ("number", "exclusiveMinimum", "maximum", 0),
        ("number", "exclusiveMaximum", "minimum", 0),
        ("string", "minLength", "maxLength", -1),
        ("string", "maxLength", "minLength", 1),
        ("array", "minItems", "maxItems", -1),
        ("array", "maxItems", "minItems", 1),
    ];
    OPPOSITES.into_iter().filter_map(move |(kind, keyword, opposite, step)| {
        let given = schema.get(keyword).filter(|it| it.is_number() && named_types(&kind.into()) & types != 0)?;
        let bound = if step == 0 { given.clone() } else { given.as_u64()?.checked_add_signed(step)?.into() };
        Some(json!({"type": kind, opposite: bound}))
    })
}
