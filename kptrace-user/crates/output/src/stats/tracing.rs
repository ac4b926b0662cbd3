//! The state of the tracing itself, from its status records.

use std::collections::{BTreeMap, BTreeSet};

use model::report::{Loss, NodeProblem, Setup, Status, StatusEvent};
use smol_str::SmolStr;

#[derive(Clone, Default)]
pub struct Tracing {
    /// A replay of several recordings has several.
    pub nodes: BTreeSet<SmolStr>,
    /// Those that are not being traced, or are slow.
    pub missing: BTreeMap<SmolStr, NodeProblem>,
    pub setup: Option<Setup>,
    /// Each node's, as it started.
    pub setups: BTreeMap<SmolStr, Setup>,
    pub api: Api,
    /// Where knowledge of Services comes from now, in words.
    pub services: String,
    pub lost: Loss,
    /// What was said when no SYN came: a summary, and hints.
    pub silence: Option<(String, Vec<String>)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Api {
    #[default]
    Unused,
    Used,
    Lost,
}

const API_SERVER: &str = "the API server";

impl Tracing {
    pub fn add(&mut self, status: Status) {
        if !matches!(status.event, StatusEvent::NodeLost { .. }) {
            self.nodes.insert(status.node.clone());
        }
        match status.event {
            StatusEvent::Start(setup) => {
                self.api = if setup.services.starts_with(API_SERVER) { Api::Used } else { Api::Unused };
                self.services = setup.services.clone();
                self.setups.insert(status.node, setup.clone());
                self.setup = Some(setup);
            }
            StatusEvent::ApiLost { reason } => {
                let fallback = reason.rsplit_once("Services come from ").map(|(_, fallback)| fallback);
                (self.api, self.services) = (Api::Lost, fallback.unwrap_or("what is known without the API").into());
            }
            StatusEvent::ApiBack => {
                let at_start = self.setup.as_ref().map(|setup| setup.services.as_str());
                let server = at_start.filter(|services| services.starts_with(API_SERVER)).unwrap_or(API_SERVER);
                (self.api, self.services) = (Api::Used, server.into());
            }
            StatusEvent::Evidence(change) => self.setup.iter_mut().for_each(|setup| setup.apply(&change)),
            StatusEvent::Lost { lost } => self.lost += lost,
            StatusEvent::Silence { summary, hints } => self.silence = Some((summary, hints)),
            StatusEvent::NodeLost { problem, .. } => _ = self.missing.insert(status.node, problem),
            StatusEvent::NodeBack => _ = self.missing.remove(&status.node),
            StatusEvent::RecordingLost { .. } | StatusEvent::End { .. } | StatusEvent::Culprit(_) => {}
        }
    }
}
