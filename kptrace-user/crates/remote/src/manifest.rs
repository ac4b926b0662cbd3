//! What installs the agents, for someone who has the binary and not its source.

use anyhow::{Result, ensure};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::PodTemplateSpec};
use model::text;

pub const NAMESPACE: &str = "kptrace";
pub const IMAGE: &str = concat!("localhost/kptrace:", env!("CARGO_PKG_VERSION"));
const MANIFEST: &str = include_str!("agent.yaml");

pub fn install_command(namespace: &str) -> String {
    let elsewhere =
        if namespace == NAMESPACE { String::new() } else { format!(" --namespace {}", text::word(namespace)) };
    // With no pipe, which a monitoring system would take for the start of performance data.
    format!("kptrace manifest --image IMAGE{elsewhere} > kptrace.yaml && kubectl apply -f kptrace.yaml")
}

/// The DaemonSet's pod.
pub(crate) fn pod_template() -> Result<PodTemplateSpec> {
    let last = MANIFEST.rsplit("\n---\n").next().unwrap_or_default();
    Ok(serde_saphyr::from_str::<DaemonSet>(last)?.spec.unwrap_or_default().template)
}

pub fn render(image: &str, namespace: &str) -> Result<String> {
    let is_reference = image.starts_with(|first: char| first.is_ascii_alphanumeric())
        && image.chars().all(|next| next.is_ascii_alphanumeric() || "._-/:@".contains(next));
    ensure!(is_reference, "{image} is not the name of an image");
    Ok(MANIFEST
        .replace(&format!("image: {IMAGE}\n"), &format!("image: \"{image}\"\n"))
        .replace(&format!("namespace: {NAMESPACE}\n"), &format!("namespace: \"{namespace}\"\n"))
        .replace(
            &format!("kind: Namespace\nmetadata:\n  name: {NAMESPACE}\n"),
            &format!("kind: Namespace\nmetadata:\n  name: \"{namespace}\"\n"),
        ))
}

/// For the command line.
pub fn namespace(text: &str) -> Result<String, &'static str> {
    let is_label = (1..=63).contains(&text.len())
        && text.chars().all(|next| next.is_ascii_lowercase() || next.is_ascii_digit() || next == '-');
    is_label.then(|| text.into()).ok_or("expected a namespace: lower-case letters, digits and dashes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_and_namespace_are_replaced_everywhere() {
        let text = render("example.com/tools/kptrace@sha256:12", "tracing").unwrap();
        assert!(text.contains("image: \"example.com/tools/kptrace@sha256:12\"") && !text.contains("localhost/"));
        assert!(text.contains("  name: \"tracing\"\n") && !text.contains("namespace: kptrace"));
    }

    #[test]
    fn a_name_cannot_add_to_the_manifest() {
        assert!(["", "a\n  privileged: true", "a\"", "-a"].iter().all(|image| render(image, NAMESPACE).is_err()));
        assert!(["", "a\nb", "a/../b", "A"].iter().all(|name| namespace(name).is_err()));
    }
}
