//! Writes objects to the API server. `kubectl proxy`, inside its host, does TLS and credentials.

use anyhow::{Context, Result, bail, ensure};
use minreq::{Method, Request};
use serde_json::{Value, json};

use crate::{host::Host, wait};

pub(super) const PORT: u16 = 8001;

/// The manual's examples have this namespace. It is made when it is first used.
const SHOP: &str = "shop";
const NAMESPACES: [&str; 3] = ["default", "kube-system", SHOP];
const LABEL: &str = "kptrace-lab";

#[derive(Clone, Copy)]
pub enum Kind {
    Node,
    Pod,
    Service,
    EndpointSlice,
}

impl Kind {
    fn collection(self, namespace: &str) -> String {
        match self {
            Self::Node => "/api/v1/nodes".into(),
            Self::Pod => format!("/api/v1/namespaces/{namespace}/pods"),
            Self::Service => format!("/api/v1/namespaces/{namespace}/services"),
            Self::EndpointSlice => {
                format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")
            }
        }
    }
}

pub struct Api {
    host: Host,
}

impl Api {
    pub(super) fn new(host: Host) -> Self {
        Self { host }
    }

    /// Creates or updates an object, with its status if it has one.
    pub fn apply(&self, kind: Kind, mut object: Value) -> Result<()> {
        object["metadata"]["labels"][LABEL] = "true".into();
        let status = object.as_object_mut().and_then(|fields| fields.remove("status"));
        let name = object["metadata"]["name"].as_str().context("the object has no name")?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        if !NAMESPACES.contains(&namespace) {
            bail!("the lab has only the namespaces {NAMESPACES:?}, not {namespace}");
        }
        if namespace == SHOP {
            let shop = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SHOP}});
            self.apply_at(&format!("/api/v1/namespaces/{SHOP}"), &shop)?;
        }
        let path = format!("{}/{name}", kind.collection(namespace));
        self.apply_at(&path, &object)?;
        if let Some(status) = status {
            let patch = request(Method::Patch, &format!("{path}/status"))
                .with_header("Content-Type", "application/merge-patch+json");
            self.send(patch.with_body(json!({"status": status}).to_string()))?;
        }
        Ok(())
    }

    fn apply_at(&self, path: &str, object: &Value) -> Result<()> {
        let apply = request(Method::Patch, &format!("{path}?fieldManager=lab&force=true"))
            .with_header("Content-Type", "application/apply-patch+yaml");
        self.send(apply.with_body(object.to_string()))
    }

    pub(super) fn delete_everything(&self) -> Result<()> {
        let namespaced = [Kind::Service, Kind::EndpointSlice, Kind::Pod]
            .into_iter()
            .flat_map(|kind| NAMESPACES.map(|namespace| kind.collection(namespace)));
        for collection in namespaced.chain([Kind::Node.collection("")]) {
            let path = format!("{collection}?labelSelector={LABEL}&gracePeriodSeconds=0");
            self.send(request(Method::Delete, &path))?;
        }
        Ok(())
    }

    pub(super) fn is_ready(&self) -> bool {
        // The server makes these objects shortly after it calls itself ready.
        ["/readyz", "/api/v1/namespaces/kube-system", "/api/v1/namespaces/default/services/kubernetes"]
            .into_iter()
            .all(|path| self.send(request(Method::Get, path)).is_ok())
    }

    fn send(&self, request: Request) -> Result<()> {
        let response = self.host.in_network(|| Ok(request.send()?))?;
        let (status, body) = (response.status_code, String::from_utf8_lossy(response.as_bytes()));
        ensure!(status < 300, "the API server answered {} with {status}: {body}", response.url);
        Ok(())
    }
}

fn request(method: Method, path: &str) -> Request {
    Request::new(method, format!("http://127.0.0.1:{PORT}{path}")).with_timeout(wait::PATIENCE.as_secs())
}
