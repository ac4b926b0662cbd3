//! Selecting by a namespace, a pod's name or labels.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::Mode,
    network::plan::{DASHBOARD, Node},
    wait,
    watch::{self, RECORDING, Watch},
};
use serde_json::json;

use crate::{
    support::*,
    why::{add_pod, add_service},
};

tests![each_name_selects_its_own, pods_are_followed_as_they_come, a_wrong_name_gets_the_near_ones];

/// The pods front and back call the Service shop/db, which has db-1 and db-2, and the dashboard.
fn shop() -> Result<Lab> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    for (name, app, node) in [
        ("front", "front", Node::Master1),
        ("back", "back", Node::Master1),
        ("db-1", "db", Node::Master2),
        ("db-2", "db", Node::Master2),
    ] {
        add_pod(&mut lab, name, app, node)?;
    }
    add_service(&mut lab, "db", 20)?;
    Ok(lab)
}

fn cluster_ip(octet: u8) -> SocketAddr {
    ([10, 96, 0, octet], 443).into()
}

fn each_name_selects_its_own() -> Result<()> {
    let lab = shop()?;
    lab.master1().sh("kubectl config set-context --current --namespace shop")?;
    // Each call is a client, the Service's address, and who answered.
    type Wanted = fn(&str, u8, &str) -> bool;
    let selections: [(&[&str], Wanted); 8] = [
        (&["-n", "shop"], |_, service, _| service == 20),
        (&["-n", "kube-system", "--service", "svc/kubernetes-dashboard"], |_, service, _| service == 10),
        (&["--service", "db"], |_, service, _| service == 20),
        (&["--from-pod", "front"], |client, _, _| client == "front"),
        (&["--to-pod", "pod/db-1", "--write", RECORDING], |_, _, server| server == "db-1"),
        (&["--from-pod", "shop/back", "--to-pod", "db-2"], |client, _, server| (client, server) == ("back", "db-2")),
        (&["--from-pod", "front", "--service", "svc/db"], |client, service, _| (client, service) == ("front", 20)),
        (&["-l", "app in (back,dashboard)"], |client, _, server| client == "back" || server == DASHBOARD),
    ];
    let watches = selections.iter().map(|(args, _)| Watch::start(lab.master1(), args)).collect::<Result<Vec<_>>>()?;
    let mut calls = Vec::new();
    for client in ["front", "back"] {
        // kube-proxy chooses at random, so this goes on until both pods of db have answered.
        for service in [10].into_iter().chain([20; 40]) {
            let dial = Dial { to: cluster_ip(service), source_port: 20000 + calls.len() as u16, udp: None };
            let saw = lab.network.host(client)?.in_network(|| dial.connect(wait::PATIENCE, wait::PATIENCE))?.saw;
            let Sees::Greeting(server) = saw else { bail!("{client} saw {saw:?}") };
            calls.push((dial.source_port, client, service, server));
            if ["db-1", "db-2"].iter().all(|pod| calls.iter().any(|call| call.1 == client && call.3 == *pod)) {
                break;
            }
        }
    }
    for (watch, (args, is_wanted)) in watches.into_iter().zip(selections) {
        let ports: Vec<_> = calls.iter().filter(|call| is_wanted(call.1, call.2, &call.3)).map(|call| call.0).collect();
        let output = watch.conclude(|output| require_attempts(output, &ports, &json!({"cause": null})));
        let output = output.map_err(|error| error.context(format!("{args:?}")))?;
        if args.contains(&RECORDING) {
            output.require_same_replay(lab.master1())?;
        }
    }
    Ok(())
}

fn pods_are_followed_as_they_come() -> Result<()> {
    let mut lab = shop()?;
    let watch = Watch::start(lab.master1(), &["-n", "shop", "-l", "app=late"])?;
    add_pod(&mut lab, "late", "late", Node::Master1)?;
    // The last connection's attempt, if it has one by the time that another's has come.
    let is_selected = |lab: &Lab, client: &str| -> Result<bool> {
        let port = Dial::to(cluster_ip(10)).expect(lab.network.host(client)?, &Sees::greeting(DASHBOARD))?.source_port;
        let has_it = || Ok(watch.output()?.attempts().iter().any(|it| it["client"]["port"] == port).then_some(()));
        Ok(wait::within(std::time::Duration::from_secs(2), "its attempt", has_it).is_ok())
    };
    wait::until("the new pod", || Ok(is_selected(&lab, "late")?.then_some(())))?;
    add_pod(&mut lab, "late", "other", Node::Master1)?;
    add_pod(&mut lab, "front", "late", Node::Master1)?;
    wait::until("the pod that got the label", || Ok(is_selected(&lab, "front")?.then_some(())))?;
    ensure!(!is_selected(&lab, "late")?, "a pod that has lost the label is still selected");
    Ok(())
}

fn a_wrong_name_gets_the_near_ones() -> Result<()> {
    let lab = shop()?;
    for (args, expected) in [
        (&["--from-pod", "front"][..], "there is no pod default/front. Did you mean shop/front?"),
        (&["-n", "shop", "--to-pod", "db"], "Did you mean shop/db-1 or shop/db-2?"),
        (&["-n", "shop", "--from-pod", "deploy/front"], "there is no Deployment shop/front"),
        (&["-n", "shop", "--service", "bd"], "Did you mean shop/db?"),
        (&["-n", "shopp"], "Did you mean shop?"),
        (&["-l", "a b"], "unable to parse requirement"),
    ] {
        let mut watch = lab.master1().spawn(watch::kptrace()?.arg("watch").args(args))?;
        ensure!(watch.wait()?.code() == Some(1) && watch.stderr_text().contains(expected), "{args:?}: {}", watch.log());
    }
    Ok(())
}
