//! A kubeconfig that works with kubectl works with kptrace, and one that does not gets one plain line.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{ControlPlane, Mode, User},
    host::{self, FILES, Host, Process},
    wait, watch,
};
use serde_json::{Value, json};

use crate::support::tests;

tests![what_kubectl_takes, what_cannot_be_used];

/// Only the API server can say that, so it shows that kptrace got through.
const ASKED: &str = "there is no pod default/nobody";
const DEAD_PROXY: &str = "HTTPS_PROXY=http://127.0.0.1:9";

/// The administrator's, with these members of its cluster added, and with this user.
fn write(host: &Host, cluster: Value, user: Option<Value>) -> Result<()> {
    let mut config: Value = serde_json::from_str(&ControlPlane::kubeconfig(User::Admin))?;
    for (key, value) in cluster.as_object().context("no members")? {
        config["clusters"][0]["cluster"][key] = value.clone();
    }
    user.into_iter().for_each(|user| config["users"][0]["user"] = user);
    Ok(fs::write(host.file("kubeconfig"), config.to_string())?)
}

fn ask(host: &Host, environment: &str) -> Result<String> {
    host.sh(&format!("{environment} {} why pod/nobody svc/none 2>&1 || true", watch::binary()?.display()))
}

fn require_both(host: &Host, environment: &str) -> Result<()> {
    host.sh(&format!("{environment} kubectl get pods"))?;
    let said = ask(host, environment)?;
    ensure!(said.contains(ASKED), "with `{environment}` and {}: {said}", fs::read_to_string(host.file("kubeconfig"))?);
    Ok(())
}

fn serve(host: &Host, port: u16, script: &str) -> Result<Process> {
    let server = host.spawn(host::command("sh")?.args(["-c", &format!("cd; exec {script}")]))?;
    wait::until(script, || Ok((!host.sh(&format!("ss -Hltn sport {port}"))?.is_empty()).then_some(())))?;
    Ok(server)
}

fn what_kubectl_takes() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let (signer, host) = (lab.control_plane().host.clone(), lab.master1());
    for exempt in ["192.168.50.1", "example.com,192.168.0.0/16,", "'*'", "192.168.50.1:6443"] {
        require_both(host, &format!("{DEAD_PROXY} NO_PROXY={exempt}"))?;
    }

    fs::write(host.file("token"), "lab-admin\n")?;
    write(host, json!({}), Some(json!({"tokenFile": format!("{FILES}/token")})))?;
    require_both(host, "")?;

    fs::write(
        host.file("empty"),
        "apiVersion: v1\nkind: Config\ncurrent-context: \"\"\nclusters: null\nusers: null\ncontexts: null\n",
    )?;
    require_both(host, "KUBECONFIG=~/empty:~/absent:~/kubeconfig")?;

    let version = signer.sh("cd; openssl ecparam -name prime256v1 -genkey -noout -out old.key
         signed='-CA clients.crt -CAkey accounts.key -out old.crt'; request='-key old.key -subj /O=system:masters/CN=old'
         openssl req -x509v1 $request $signed || openssl req -new $request | openssl x509 -req $signed
         openssl x509 -in old.crt -text")?;
    ensure!(version.contains("Version: 1 "), "that is no version 1 certificate:\n{version}");
    ["old.crt", "old.key"].iter().try_for_each(|name| fs::copy(signer.file(name), host.file(name)).map(drop))?;
    write(host, json!({}), Some(json!({"client-certificate": "old.crt", "client-key": "old.key"})))?;
    require_both(host, "")?;

    // From here on, only the proxies reach the API server.
    host.sh("iptables -A OUTPUT -p tcp --dport 6443 -j REJECT")?;
    fs::write(lab.client().file("tinyproxy.conf"), "Port 3128\nBasicAuth user secret\n")?;
    let _http = serve(lab.client(), 3128, "tinyproxy -d -c tinyproxy.conf")?;
    let _socks = serve(lab.client(), 1080, "microsocks -u user -P secret")?;
    require_both(host, "https_proxy=user:secret@192.168.50.100:3128")?;
    for url in ["http://user:secret@192.168.50.100:3128", "socks5://user:secret@192.168.50.100:1080"] {
        write(host, json!({"proxy-url": url}), None)?;
        require_both(host, &format!("{DEAD_PROXY} NO_PROXY='*'"))?;
    }
    Ok(())
}

fn what_cannot_be_used() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let host = lab.master1();
    host.sh(
        "cd; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout own.key -out own.crt \\
         -subj /CN=own -addext subjectAltName=IP:127.0.0.1",
    )?;
    let _server = serve(host, 8443, "openssl s_server -accept 8443 -cert own.crt -key own.key -www")?;
    let cases = [
        (json!({"server": "192.168.50.1:6443"}), None, "no URL that starts with https://"),
        (json!({"server": "https://127.0.0.1:8443", "certificate-authority": "own.crt"}), None, "(CA:TRUE)"),
        (json!({"certificate-authority": "own.crt"}), None, "not signed by the kubeconfig's certificate authority"),
        (json!({"tls-server-name": "other.example"}), None, "is not for this name"),
        (
            json!({"proxy-url": "http://user:secret@127.0.0.1:9"}),
            None,
            "(through the proxy 127.0.0.1:9): Connection refused",
        ),
        (json!({"proxy-url": "ftp://127.0.0.1"}), None, "proxy-url is no http, https or socks5 URL"),
        (json!({}), Some(json!({"token": "secret"})), "does not accept these credentials"),
        (json!({}), Some(json!({"tokenFile": "/absent"})), "cannot read the token file /absent"),
        (json!({}), Some(json!({"client-certificate": "apiserver.crt", "client-key": "own.key"})), "does not belong"),
        (json!({}), Some(json!({"token": ["secret"]})), "cannot use the kubeconfig"),
    ];
    for (cluster, user, expected) in cases {
        write(host, cluster, user)?;
        let said = ask(host, "")?;
        ensure!(
            said.contains(expected) && said.lines().count() == 1 && !said.contains("secret"),
            "no `{expected}` in {said}"
        );
    }
    Ok(())
}
