//! Reads what `kubectl get services,endpointslices,pods -A -o yaml` (or `json`) printed.

use std::{collections::HashSet, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::Error;

use super::{
    Catalog,
    convert::{self, ListsEndpoints},
    documents::{self, Document},
};

const MAX_MEBIBYTES: u64 = 128;
const EXPECTED: &str = "expected what `kubectl get services,endpointslices,pods -A -o yaml` prints";

pub fn read(path: &Path) -> Result<Catalog> {
    let text = host::read_file(path, MAX_MEBIBYTES)?;
    parse(&text).with_context(|| format!("cannot use {} ({EXPECTED})", path.display()))
}

fn parse(text: &str) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    for document in documents::split(text) {
        let (mut object, line) = (object(&document)?, document.line);
        let Some(Value::String(kind)) = object.remove("kind") else {
            bail!("what starts on line {line} has no `kind`, so it may be cut short")
        };
        let items = match object.remove("items") {
            Some(Value::Array(items)) => items,
            Some(Value::Null) => Vec::new(),
            Some(_) => bail!("the `items` of what starts on line {line} are no list"),
            None => vec![Value::Object(object)],
        };
        for item in items {
            // The items of a typed list, as the API server sends it, do not repeat their kind.
            let kind = item["kind"].as_str().unwrap_or(kind.trim_end_matches("List")).to_owned();
            let name = item["metadata"]["name"].as_str().unwrap_or("with no name").to_owned();
            add(&mut catalog, &kind, item).with_context(|| format!("the {kind} {name} is malformed"))?;
        }
    }
    ensure!(!catalog.services.is_empty(), "it has no Service");
    // Of an object that was saved twice, the later one counts.
    let mut names = HashSet::new();
    catalog.pods.reverse();
    catalog.pods.retain(|(pod, _)| names.insert(pod.name.clone()));
    catalog.pods.reverse();
    Ok(catalog)
}

fn object(Document { line, text }: &Document) -> Result<Map<String, Value>> {
    // The file's size is limited already, and the defaults would refuse a cluster of a few hundred pods.
    let budget =
        serde_saphyr::budget! { max_events: usize::MAX, max_nodes: usize::MAX, max_total_scalar_bytes: usize::MAX };
    serde_saphyr::from_str_with_options(text, serde_saphyr::options! { budget: budget, with_snippet: false }).map_err(
        |error| {
            log::info!("{error}");
            let line = line + error.location().map_or(0, |at| (at.line() as usize).saturating_sub(1));
            match error {
                Error::DuplicateMappingKey { .. } => {
                    anyhow!("line {line} repeats a key, so the lines before it may be cut short")
                }
                _ => anyhow!(
                    "line {line} is not valid YAML or JSON; lines may have been wrapped, cut or indented in a paste"
                ),
            }
        },
    )
}

fn add(catalog: &mut Catalog, kind: &str, mut item: Value) -> Result<()> {
    // Older versions of these kinds have the same fields under another apiVersion.
    item.as_object_mut().and_then(|fields| fields.remove("apiVersion"));
    match kind {
        "Service" => {
            let service: core::Service = serde_json::from_value(item)?;
            catalog.set_service(convert::name(&service.metadata), Some(convert::service(service)), None);
        }
        "EndpointSlice" => add_slice::<EndpointSlice>(catalog, item)?,
        "Endpoints" => add_slice::<core::Endpoints>(catalog, item)?,
        "Pod" => {
            let pod: core::Pod = serde_json::from_value(item)?;
            catalog.pods.push((convert::pod(&pod), pod.metadata.labels.unwrap_or_default()));
        }
        _ => {}
    }
    Ok(())
}

fn add_slice<K: ListsEndpoints + DeserializeOwned>(catalog: &mut Catalog, item: Value) -> Result<()> {
    if let Some((service, name, slice)) = serde_json::from_value::<K>(item)?.into_slice() {
        catalog.set_slice(service, name, Some(slice), None);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use model::facts::cluster::Role;

    const LIST: &str = "\
apiVersion: v1
items:
- apiVersion: v1
  kind: Service
  metadata: {name: web, namespace: shop}
  spec:
    clusterIP: 10.96.0.7
    ports:
    - {name: http, nodePort: 30080, port: 80, targetPort: http}
- addressType: IPv4
  apiVersion: discovery.k8s.io/v1
  endpoints:
  - addresses: [10.32.2.2]
    nodeName: worker
    targetRef: {kind: Pod, name: web-1, namespace: shop}
  kind: EndpointSlice
  metadata:
    labels: {kubernetes.io/service-name: web}
    name: web-x
    namespace: shop
  ports:
  - {name: http, port: 8080}
kind: List
";

    fn roles(catalog: &Catalog) -> Vec<(Role, usize)> {
        let destinations = ["192.0.2.1:30080", "10.96.0.7:80", "10.32.2.2:8080", "10.96.0.7:8080"];
        let matches = destinations.iter().flat_map(|text| {
            catalog.matches(Default::default(), text.parse::<std::net::SocketAddr>().unwrap().into(), &[], host::now())
        });
        matches.map(|port| (port.role, port.usable_endpoints().count())).collect()
    }

    #[test]
    fn a_file_gives_the_same_services_however_it_was_saved() {
        let json = serde_json::to_string_pretty(&serde_saphyr::from_str::<Value>(LIST).unwrap()).unwrap();
        let utf16: Vec<u8> =
            format!("\u{feff}{}", LIST.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
        let pasted = |output: &str| {
            format!(
                "[ops@jump ~]$ kubectl get svc,ep -o yaml\nWarning: v1 Endpoints is deprecated\n{output}\nops@jump:~$ "
            )
            .into_bytes()
        };
        let prefixed =
            |prefix: &str, text: &str| String::from_iter(text.lines().map(|line| format!("{prefix}{line}\n")));
        let fenced = format!("Output: see below\n\n- from master1\n```yaml\n{LIST}```\n\n- thanks\n");
        let list = serde_saphyr::from_str::<Value>(LIST).unwrap();
        let [service, slice] = [0, 1].map(|index| &list["items"][index]);
        let yaml = |object: &Value| serde_saphyr::to_string(object).unwrap();
        for bytes in [
            prefixed("> ", &fenced).into(),
            prefixed("    ", &fenced).into(),
            fenced.into(),
            format!("It prints:\n\n{}\nAny idea?", prefixed("    ", LIST)).into(),
            [LIST, &json, "\n", LIST].concat().into(),
            format!("\u{feff}{}\u{feff}{}", yaml(service), yaml(slice)).into(),
            format!("{}{}", yaml(slice), yaml(service)).into(),
            format!("---\n{}---\n{}...\n", yaml(service), yaml(slice)).into(),
            format!("{service}\n{slice:#}\n").into(),
            pasted(LIST),
            pasted(&json),
            LIST.into(),
            format!("\u{feff}{LIST}\n\n").into_bytes(),
            json.into_bytes(),
            utf16,
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(
                roles(&read(file.path()).unwrap()),
                [(Role::NodePort, 1), (Role::ClusterIp, 1), (Role::Endpoint, 1)]
            );
        }
    }

    #[test]
    fn an_error_names_the_files_line_and_what_is_wrong_there() {
        let error = |from, to| parse(&format!("{LIST}{}", LIST.replace(from, to))).err().unwrap().to_string();
        assert!(error("  spec:\n", "  kind: Pod\n  spec:\n").starts_with("line 29 repeats a key"));
        assert!(error("    ports:\n", "   ports:\n").starts_with("line 31 is not valid YAML or JSON"));
        assert!(error("kind: List\n", "").starts_with("what starts on line 24 has no `kind`"));
    }

    #[test]
    fn a_redacted_cluster_ip_is_unknown_and_not_absent() {
        for (address, is_headless) in [("REDACTED", false), ("None", true)] {
            let catalog = parse(&LIST.replace("10.96.0.7", address)).unwrap();
            let service = catalog.services.values().next().unwrap();
            assert_eq!((service.is_headless, service.addresses.len()), (is_headless, 0));
        }
    }

    #[test]
    fn an_empty_slice_is_no_error() {
        let emptied = LIST.replace("  endpoints:\n  - addresses: [10.32.2.2]\n    nodeName: worker\n    targetRef: {kind: Pod, name: web-1, namespace: shop}\n", "  endpoints: null\n");
        assert_eq!(roles(&parse(&emptied).unwrap()), [(Role::NodePort, 0), (Role::ClusterIp, 0)]);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn a_file_that_is_cut_short_is_refused(length in 0..LIST.len() - "kind: List\n".len()) {
            prop_assert!(parse(&LIST[..length]).is_err());
        }
    }
}
