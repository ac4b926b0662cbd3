//! Compares today's JSON with what was released. Wording may change, and things may be added.

use serde_json::Value;

/// The fields that hold sentences for people.
const WORDING: [&str; 13] = [
    "assumptions",
    "description",
    "doubt",
    "evidence",
    "hints",
    "limits",
    "message",
    "persistence",
    "reason",
    "selection",
    "services",
    "status_detail",
    "summary",
];

/// The lists that may gain items.
const GROWING: [&str; 3] = ["enum", "notes", "oneOf"];

#[derive(Debug, PartialEq)]
pub struct Difference {
    /// Such as `.cause.code`.
    pub field: String,
    pub was: Value,
    pub now: Value,
}

/// `unstable` names the fields whose values differ from one run or release to the next.
pub fn differences(released: &Value, today: &Value, unstable: &[&str]) -> Vec<Difference> {
    at("", released, today, unstable)
}

fn at(field: &str, was: &Value, now: &Value, unstable: &[&str]) -> Vec<Difference> {
    let name = field.rsplit('.').next().unwrap_or_default();
    let is_same = match (was, now) {
        (Value::Object(fields), Value::Object(_)) => {
            let inner = |(name, value)| at(&format!("{field}.{name}"), value, &now[name], unstable);
            return fields.iter().flat_map(inner).collect();
        }
        (Value::String(_), Value::String(_)) if WORDING.contains(&name) || unstable.contains(&name) => true,
        (Value::Array(old), Value::Array(new)) if WORDING.contains(&name) => old.is_empty() || !new.is_empty(),
        (Value::Array(old), Value::Array(new)) if GROWING.contains(&name) => {
            old.iter().all(|old| new.iter().any(|new| at("", old, new, unstable).is_empty()))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            return old.iter().zip(new).flat_map(|(old, new)| at(field, old, new, unstable)).collect();
        }
        _ => was == now,
    };
    Vec::from_iter((!is_same).then(|| Difference { field: field.into(), was: was.clone(), now: now.clone() }))
}

#[test]
fn only_wording_and_additions_pass() {
    use serde_json::json;
    let released = json!({
        "cause": {"code": "no-route", "summary": "Old.", "fix": {"command": "ip route del"}},
        "notes": [{"code": "local-client"}],
        "path": [{"place": "received"}],
        "rule": null,
    });
    let changed = |pointer: &str, value: Value| {
        let mut today = released.clone();
        *today.pointer_mut(pointer).unwrap() = value;
        today["added"] = 1.into();
        differences(&released, &today, &[]).into_iter().map(|it| it.field).collect::<String>()
    };
    assert_eq!(changed("/cause/summary", json!("New.")), "");
    assert_eq!(changed("/notes", json!([{"code": "new"}, {"code": "local-client"}])), "");
    assert_eq!(changed("/cause/summary", json!(null)), ".cause.summary");
    assert_eq!(changed("/cause/fix/command", json!("ip route add")), ".cause.fix.command");
    assert_eq!(changed("/notes", json!([])), ".notes");
    assert_eq!(changed("/path/0/place", json!("sent")), ".path.place");
    assert_eq!(changed("/rule", json!({"chain": "INPUT"})), ".rule");
}
