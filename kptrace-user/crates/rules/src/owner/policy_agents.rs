//! The programs whose every drop is a NetworkPolicy's, whether by a rule or by a tc program.

use super::{Meaning, Owner, Stop};

const fn agent(name: &'static str, prefixes: &'static [&'static str]) -> Owner {
    Owner { enforces_policies: true, meaning: |_| Some(Meaning::NetworkPolicy), ..Owner::new(name, prefixes) }
}

pub static KUBE_ROUTER: Owner = agent("kube-router", &["KUBE-POD-FW-", "KUBE-NWPLCY-", "KUBE-ROUTER-"]);

pub static AZURE: Owner = agent("Azure's network policy manager", &["AZURE-NPM"]);

pub static WEAVE: Owner = Owner {
    claims: follows_weave_policies,
    meaning: |stop| {
        (stop.chain.name.starts_with("WEAVE-NPC") || follows_weave_policies(stop)).then_some(Meaning::NetworkPolicy)
    },
    ..agent("Weave", &["WEAVE"])
};

/// Weave's own drop follows its jump to WEAVE-NPC, in the base chain.
fn follows_weave_policies(stop: &Stop) -> bool {
    !stop.is_policy
        && stop.output == Some("weave")
        && stop.earlier_rules().take(2).any(|rule| rule.target() == Some("WEAVE-NPC"))
}

/// Whose a tc program is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    /// It enforces NetworkPolicies and does nothing else.
    PolicyAgent(&'static str),
    /// It is a CNI's whole data plane, which drops for many reasons.
    DataPlane,
}

pub fn program(name: &str, device: &str) -> Option<Program> {
    match name {
        "handle_ingress" | "handle_egress" if device.starts_with("eni") => {
            Some(Program::PolicyAgent("AWS's network policy agent"))
        }
        _ if name.starts_with("cil_") || name.starts_with("cali") => Some(Program::DataPlane),
        _ => None,
    }
}
