//! What kube-proxy says of itself, and so whether its rules are late or only not due yet.

use std::time::Duration;

use super::node::Process;
use crate::time::Moment;

/// kube-proxy's default, and what is assumed where its setting cannot be read.
const USUAL_MIN_SYNC_PERIOD: Duration = Duration::from_secs(1);
/// For a change to reach kube-proxy, and for a sync that takes longer than usual.
const SLACK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeProxyHealth {
    /// A process of that name in the node's network namespace.
    pub process: Option<Process>,
    pub is_stopped: bool,
    /// The HTTP status of its `/healthz`, if it answered.
    pub status: Option<u16>,
    pub mode: Option<String>,
    /// How long it may hold a change back, by its own setting.
    pub min_sync_period: Option<Duration>,
    /// How long its syncs have taken on average.
    pub sync_duration: Option<Duration>,
    /// When its last sync ended, if its metrics show no change that waits for the next.
    pub idle_since: Option<Moment>,
    /// What runs it, where that is not a DaemonSet.
    pub distribution: Option<Distribution>,
}

/// A distribution of Kubernetes that runs kube-proxy in a way of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    K3sServer,
    K3sAgent,
    Rke2,
    MicroK8s,
}

impl Distribution {
    /// The start of a sentence that says how to restart kube-proxy.
    pub fn restart(distribution: Option<Self>) -> &'static str {
        match distribution {
            None => "Restart kube-proxy on this node",
            Some(Self::K3sServer) => {
                "Restart k3s, which has kube-proxy inside (systemctl restart k3s; pods keep running)"
            }
            Some(Self::K3sAgent) => {
                "Restart k3s, which has kube-proxy inside (systemctl restart k3s-agent; pods keep running)"
            }
            Some(Self::Rke2) => {
                "Restart the container of RKE2's static kube-proxy pod (pkill -x kube-proxy, and the kubelet starts it \
                 again; deleting the pod with kubectl does not)"
            }
            Some(Self::MicroK8s) => {
                "Restart MicroK8s's kubelite, which has kube-proxy inside (snap restart microk8s.daemon-kubelite)"
            }
        }
    }
}

impl KubeProxyHealth {
    pub fn is_working(&self) -> bool {
        !self.is_stopped && self.status.map_or(self.process.is_some(), |status| status == 200)
    }

    /// How long a working kube-proxy may take to apply a change. The change may have to wait for a sync to end first.
    pub fn allowed_delay(&self) -> Duration {
        let period = self.min_sync_period.unwrap_or_default().max(USUAL_MIN_SYNC_PERIOD);
        period.saturating_add(self.sync_duration.unwrap_or_default().saturating_mul(2)).saturating_add(SLACK)
    }

    /// Whether at `moment` it may have had a change still to apply, without being late.
    pub fn may_be_in_time(&self, changed_at: Moment, moment: Moment) -> bool {
        let had_applied_all = self.idle_since.is_some_and(|idle_since| idle_since < moment);
        self.is_working() && !had_applied_all && moment.since(changed_at) <= self.allowed_delay()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_in_time_by_its_own_setting_and_only_while_it_works() {
        let second = |count: u64| Moment(count * 1_000_000_000);
        let usual = KubeProxyHealth { status: Some(200), ..KubeProxyHealth::default() };
        let patient = KubeProxyHealth { min_sync_period: Some(Duration::from_secs(10)), ..usual.clone() };
        let cases = [
            (usual.clone(), 101, true),
            (usual.clone(), 104, false),
            (KubeProxyHealth { sync_duration: Some(Duration::from_secs(3)), ..usual }, 104, true),
            (patient.clone(), 104, true),
            (patient.clone(), 112, false),
            (KubeProxyHealth { idle_since: Some(second(102)), ..patient.clone() }, 104, false),
            (KubeProxyHealth { idle_since: Some(second(105)), ..patient.clone() }, 104, true),
            (KubeProxyHealth { status: Some(503), ..patient.clone() }, 104, false),
            (KubeProxyHealth { is_stopped: true, ..patient }, 104, false),
            (KubeProxyHealth::default(), 100, false),
        ];
        for (health, at, expected) in cases {
            assert_eq!(health.may_be_in_time(second(100), second(at)), expected, "{health:?} at {at}");
        }
    }
}
