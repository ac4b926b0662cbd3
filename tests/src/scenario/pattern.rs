//! Matches a JSON record against the part of it that a test cares about.

use anyhow::{Result, ensure};
use serde_json::Value;

/// Fails, naming every difference, unless `actual` has all that `pattern` has.
///
/// An object may have more fields, and an array more items between those of the pattern. An absent
/// field counts as null. TOML has no null, so the string `"none"` stands for it as well as for itself.
pub fn require(pattern: &Value, actual: &Value) -> Result<()> {
    let differences = differences(pattern, actual);
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

pub fn differences(pattern: &Value, actual: &Value) -> Vec<String> {
    compare("", pattern, actual)
}

fn compare(place: &str, pattern: &Value, actual: &Value) -> Vec<String> {
    match (pattern, actual) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().flat_map(|(name, field)| compare(&format!("{place}.{name}"), field, &actual[name])).collect()
        }
        (Value::Array(wanted), Value::Array(items)) => {
            let mut rest = items.iter();
            let missing = wanted.iter().find(|wanted| !rest.any(|item| compare(place, wanted, item).is_empty()));
            missing.map(|wanted| format!("{place}: no item, in its turn, matches {wanted}")).into_iter().collect()
        }
        _ if pattern == actual || (pattern == "none" && actual.is_null()) => Vec::new(),
        _ => vec![format!("{place}: expected {pattern}, found {actual}")],
    }
}

/// All the strings and numbers in `value`, one a line.
pub fn text(value: &Value) -> String {
    match value {
        Value::Object(fields) => fields.values().map(text).collect(),
        Value::Array(items) => items.iter().map(text).collect(),
        Value::String(string) => format!("{string}\n"),
        Value::Number(number) => format!("{number}\n"),
        Value::Null | Value::Bool(_) => String::new(),
    }
}

/// However the text is wrapped.
pub fn require_words(text: &str, words: &[&str]) -> Result<()> {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let missing: Vec<_> = words.iter().filter(|words| !flowing.contains(**words)).collect();
    ensure!(missing.is_empty(), "{missing:?} not in:\n{text}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn extra_fields_match_and_every_difference_is_named() {
        let actual = json!({"outcome": "dropped", "cause": {"code": "no-route", "hook": null}});
        assert!(require(&json!({"cause": {"code": "no-route", "hook": "none"}, "rule": null}), &actual).is_ok());
        assert_eq!(
            differences(&json!({"cause": {"code": "tc-drop"}, "rule": {"policy": true}}), &actual),
            [r#".cause.code: expected "tc-drop", found "no-route""#, r#".rule: expected {"policy":true}, found null"#]
        );
        assert!(require(&json!({"cause": "none"}), &actual).is_err());
    }

    #[test]
    fn array_items_match_in_order() {
        let path = json!([{"place": "received"}, {"place": "FORWARD"}, {"place": "sent"}]);
        assert!(require(&json!([{"place": "received"}, {"place": "sent"}]), &path).is_ok());
        assert!(require(&json!([{"place": "sent"}, {"place": "received"}]), &path).is_err());
    }
}
