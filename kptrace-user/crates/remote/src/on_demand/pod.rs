//! One node's pod: the DaemonSet's, with a stock image, no credentials, and a place for the program.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{EmptyDirVolumeSource, EnvVar, Pod, PodSpec, Volume, VolumeMount},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use model::report::NodeProblem;

use super::{lease::Lease, upload::DIRECTORY};
use crate::{Post, Trouble, manifest};

/// How long a kubelet may take to notice its pod, and then to pull the image.
const KUBELET_PATIENCE: Duration = Duration::from_secs(10);
const PULL_PATIENCE: Duration = Duration::from_secs(90);

pub fn for_node(post: &Post, image: &str, lease: &Lease) -> Result<Pod> {
    let template = manifest::pod_template()?;
    let mut spec = template.spec.context("the manifest has no pod")?;
    let wait = format!(
        "n=0; until [ -e {DIRECTORY}/kptrace ]; do [ $((n += 1)) -lt 300 ] || exit; sleep 1; done; exec kptrace agent --until-idle"
    );
    for container in &mut spec.containers {
        (container.image, container.args) = (Some(image.into()), None);
        container.command = Some(["sh", "-c", &wait].map(Into::into).into());
        let path = Some(format!("{DIRECTORY}:/usr/sbin:/usr/bin:/sbin:/bin"));
        container.env = Some(vec![EnvVar { name: "PATH".into(), value: path, value_from: None }]);
        let mount = VolumeMount { name: "program".into(), mount_path: DIRECTORY.into(), ..Default::default() };
        container.volume_mounts = Some(vec![mount]);
        let capabilities = container.security_context.iter_mut().flat_map(|it| &mut it.capabilities);
        for added in capabilities.flat_map(|it| &mut it.add) {
            added.retain(|name| {
                name != "SYS_RESOURCE" || post.system.as_ref().is_some_and(|it| is_before_5_11(&it.kernel))
            });
        }
    }
    let memory = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: None };
    let spec = PodSpec {
        node_name: Some(post.node.to_string()),
        node_selector: None,
        restart_policy: Some("Never".into()),
        service_account_name: None,
        automount_service_account_token: Some(false),
        // Otherwise the pod of a kubelet that has died would stay.
        termination_grace_period_seconds: Some(0),
        volumes: Some(vec![Volume { name: "program".into(), empty_dir: Some(memory), ..Default::default() }]),
        ..spec
    };
    let metadata = ObjectMeta {
        generate_name: Some(lease.name() + "-"),
        labels: Some(lease.labels()),
        owner_references: lease.owner().map(|owner| vec![owner]),
        ..template.metadata.unwrap_or_default()
    };
    Ok(Pod { metadata, spec: Some(spec), status: None })
}

fn is_before_5_11(release: &str) -> bool {
    let mut numbers = release.split(|next: char| !next.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) < (Some(5), Some(11))
}

/// Whether it runs, or why it never will.
pub fn progress(pod: &Pod, age: Duration) -> Result<bool, Trouble> {
    let status = pod.status.clone().unwrap_or_default();
    let state = status.container_statuses.into_iter().flatten().find_map(|it| it.state).unwrap_or_default();
    let image =
        pod.spec.iter().flat_map(|spec| &spec.containers).find_map(|it| it.image.as_deref()).unwrap_or_default();
    let (reason, message) = match (state.waiting, state.terminated) {
        (Some(waiting), _) => (waiting.reason, waiting.message),
        (_, Some(ended)) => (ended.reason, ended.message),
        _ => (status.reason, status.message),
    };
    let (reason, message) = (reason.unwrap_or_default(), message.unwrap_or_default());
    let words = match status.phase.as_deref() {
        _ if state.running.is_some() => return Ok(true),
        _ if reason.contains("Image") => {
            format!("it cannot pull {image}. Give --image one that it has or can pull, with a shell ({message})")
        }
        _ if message.contains("executable file not found") => {
            format!("{image} has no shell. Give --image one that has")
        }
        Some("Failed" | "Succeeded") => format!("its pod has ended: {reason} {message}"),
        _ if reason.ends_with("Error") => format!("its pod cannot start: {message}"),
        _ if status.start_time.is_none() && age > KUBELET_PATIENCE => {
            let words = format!("its kubelet has not taken the agent's pod in {} s", KUBELET_PATIENCE.as_secs());
            return Err(Trouble::new(NodeProblem::Down, words));
        }
        _ if age > PULL_PATIENCE => format!("its pod has not started in {} s ({reason})", PULL_PATIENCE.as_secs()),
        _ => return Ok(false),
    };
    Err(Trouble::new(NodeProblem::NoAgent, words))
}
