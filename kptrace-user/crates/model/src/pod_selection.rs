//! A selection of attempts by the pods at their ends.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use smol_str::SmolStr;

use crate::{facts::ObjectName, report::Report};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Client,
    Server,
    Either,
}

/// Pods as an operator names them.
#[derive(Clone, Debug, PartialEq)]
pub struct PodQuery {
    pub end: End,
    /// `None` for all.
    pub namespace: Option<SmolStr>,
    pub name: Option<SmolStr>,
    /// As kubectl takes them.
    pub labels: Option<String>,
}

/// The pods that are selected at one end, as they are at one time.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectedPods {
    pub end: End,
    pub addresses: BTreeSet<IpAddr>,
    /// Those that list one of them as an endpoint, ready or not.
    pub services: BTreeSet<ObjectName>,
}

impl SelectedPods {
    /// An attempt that failed before an endpoint was chosen may have been meant for any pod of its Service.
    pub fn has(&self, report: &Report) -> bool {
        let is_client = self.addresses.contains(&report.client.ip);
        let has_no_server = report.dnat.is_none() && report.pod.is_none() && report.cause.is_some();
        let is_server = self.addresses.contains(&report.dnat.unwrap_or(report.destination).ip)
            || has_no_server && report.service.as_ref().is_some_and(|service| self.services.contains(&service.name));
        match self.end {
            End::Client => is_client,
            End::Server => is_server,
            End::Either => is_client || is_server,
        }
    }
}

/// "from pod shop/front".
impl fmt::Display for PodQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.end {
            End::Client => "from",
            End::Server => "on",
            End::Either => "on or from",
        })?;
        match (&self.namespace, &self.name, self.labels.as_deref().unwrap_or_default()) {
            (Some(namespace), Some(name), _) => write!(f, " pod {namespace}/{name}"),
            (Some(namespace), None, labels) => write!(f, " the pods with {labels} in {namespace}"),
            (None, _, labels) => write!(f, " the pods with {labels}"),
        }
    }
}
