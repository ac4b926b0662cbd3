//! Without its API server, kptrace warns once and traces all the same.

use std::fs;

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{ControlPlane, Mode, User},
    network::plan::CLIENT,
    server::Server,
    watch::Watch,
};
use serde_json::json;

use crate::support::*;

tests![missing, slow, forbidden, working_server_gives_no_warning];

/// A port of the lab's client, which stands in for the API server's machine.
const STAND_IN: u16 = 6443;

fn stand_in() -> String {
    ControlPlane::kubeconfig_for(&format!("https://{}:{STAND_IN}", CLIENT.v4), User::Admin)
}

fn missing() -> Result<()> {
    traces_with_one_warning(&Lab::start(Mode::IptablesNft)?, &stand_in())
}

fn slow() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let _server = Server { stuck: true, ..Server::on_port("slow-api", STAND_IN) }.start(lab.client())?;
    traces_with_one_warning(&lab, &stand_in())
}

fn forbidden() -> Result<()> {
    traces_with_one_warning(&Lab::start(Mode::IptablesNft)?, &ControlPlane::kubeconfig(User::Nobody))
}

fn traces_with_one_warning(lab: &Lab, kubeconfig: &str) -> Result<()> {
    fs::write(lab.master1().file("other-kubeconfig"), kubeconfig)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--kubeconfig", "/run/lab/other-kubeconfig"]))?;
    let visit = lab.visit_dashboard()?;
    let service = json!({"namespace": "kube-system", "name": "kubernetes-dashboard", "source": "rules"});
    let expected = json!({"outcome": "answered", "cause": null, "service": service});
    let output = watch.conclude(|output| {
        require_attempts(output, &[visit.source_port], &expected)?;
        require_one_warning(output, "API")
    });
    output.map(drop)
}

fn working_server_gives_no_warning() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let visit = lab.visit_dashboard()?;
    let output = watch.conclude(|output| {
        ensure!(output.warnings().is_empty(), "there are warnings");
        require_attempts(output, &[visit.source_port], &json!({"service": {"source": "api"}}))
    });
    output.map(drop)
}
