//! Replays the exchanges of one recording, in order, against one simulator.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use azure_ccm_arm_sim::{
    Sim,
    json::{items, lower_id, text},
    path::{self, last_segment, parent_id, shape, top_level_id, without_last_segment},
};
use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};
use url::Url;

use super::{
    Verdict, client,
    fields::{Comparison, ShownFields, collect_chosen_values},
    headers,
    kinds::{self, Model},
    mirror::Mirror,
    seeding::{Seeded, UNTIL_TOLD},
};
use crate::{
    recording::{Exchange, Recording, on_simulator},
    simulator_token::simulator_token,
};

/// The simulator's counterpart of a link to a recorded operation.
#[derive(Clone)]
struct PollLink {
    url: Url,
    /// The id of the resource that is written.
    resource: String,
}

pub(super) struct Session {
    mirror: Mirror,
    token: String,
    keeps_retry_after: bool,
    /// What the recording's answers show, by API version.
    shown_fields: HashMap<String, ShownFields>,
    known_values: HashSet<String>,
    /// By [`link_key`]; `None` for the operation of a write that was not replayed.
    poll_links: HashMap<String, Option<PollLink>>,
}

impl Session {
    pub(super) fn new(recording: &Recording) -> Result<Self> {
        let sim = Sim::empty();
        sim.configure(|knobs| {
            knobs.operation_time = UNTIL_TOLD;
            knobs.token_lifetime = UNTIL_TOLD;
            knobs.page_size = usize::MAX;
            // The recording tells when a scale set's ETag has changed.
            knobs.scale_set_etag_lag = None;
        });
        let exchanges = || recording.exchanges.iter().map(|(_, exchange)| exchange);
        let mut shown_fields: HashMap<_, ShownFields> = HashMap::new();
        for exchange in exchanges() {
            let url = on_simulator(&exchange.url)?;
            shown_fields.entry(api_version(&url)).or_default().add(&collection(&url), &exchange.response);
        }
        Ok(Self {
            token: simulator_token(&sim)?,
            mirror: Mirror::new(sim),
            keeps_retry_after: exchanges().any(|exchange| exchange.header("retry-after").is_some()),
            shown_fields,
            known_values: HashSet::new(),
            poll_links: HashMap::new(),
        })
    }

    pub(super) async fn replay(&mut self, exchange: &Exchange) -> Result<Verdict> {
        let url = on_simulator(&exchange.url)?;
        collect_chosen_values(&exchange.request, &mut self.known_values);
        let mut differences = Vec::new();
        let verdict = if kinds::is_poll(&url) {
            self.replay_poll(exchange, &url)?
        } else {
            match kinds::model(exchange, &url) {
                Ok(model) => {
                    differences = client::check_model(exchange, &url, model);
                    // The simulator is seeded only with documents that have the structure of their kind.
                    if differences.is_empty() {
                        self.replay_call(exchange, &url, model)?
                    } else {
                        self.note_unreplayed(exchange, &url)?;
                        Verdict::Differs(Vec::new())
                    }
                }
                Err(reason) => {
                    self.note_unreplayed(exchange, &url)?;
                    return Ok(Verdict::Skipped(reason));
                }
            }
        };
        collect_chosen_values(&exchange.response, &mut self.known_values);
        // What the client makes of an answer can be checked even where the simulator cannot be seeded.
        differences.extend(client::check_meaning(exchange, &url).await?);
        if differences.is_empty() {
            return Ok(verdict);
        }
        if let Verdict::Differs(more) = verdict {
            differences.extend(more);
        }
        Ok(Verdict::Differs(differences))
    }

    /// A write that the simulator does not make leaves the simulator's copy out of date.
    fn note_unreplayed(&mut self, exchange: &Exchange, url: &Url) -> Result<()> {
        let may_have_written = exchange.is_success() || exchange.status >= 500;
        if exchange.method != "GET" && may_have_written {
            self.mirror.sim.finish_operations_on(top_level_id(url.path()));
            self.mirror.forget(top_level_id(url.path()));
            if exchange.method == "DELETE" && exchange.is_success() {
                self.mirror.remove(url.path());
            }
            self.note_poll_links(exchange, None, "")?;
        }
        Ok(())
    }

    fn note_poll_links(&mut self, recorded: &Exchange, simulated: Option<&Exchange>, resource: &str) -> Result<()> {
        for header in ["azure-asyncoperation", "location"] {
            let Some(link) = recorded.header(header) else { continue };
            let url = simulated.and_then(|simulated| simulated.header(header)).map(Url::parse).transpose()?;
            let counterpart = url.map(|url| PollLink { url, resource: resource.to_owned() });
            self.poll_links.insert(link_key(&on_simulator(link)?), counterpart);
        }
        Ok(())
    }

    fn replay_poll(&mut self, exchange: &Exchange, url: &Url) -> Result<Verdict> {
        let skipped = |reason: &str| Ok(Verdict::Skipped(reason.into()));
        let link = match self.poll_links.get(&link_key(url)) {
            Some(Some(link)) => link.clone(),
            Some(None) => return skipped("a poll of a skipped write (the client is checked, the simulator is not)"),
            None => return skipped("cannot be seeded: a poll of a write that the recording lacks"),
        };
        if !exchange.is_success() || matches!(text(&exchange.response["status"]), "Failed" | "Canceled") {
            self.mirror.forget(top_level_id(&link.resource));
            return skipped("cannot be seeded: the operation or its poll failed within Azure");
        }
        let is_running = |answer: &Exchange| match client::is_location(url) {
            true => answer.status == 202,
            false => answer.response["status"] != "Succeeded",
        };
        let poll = Exchange { request_headers: Default::default(), ..exchange.clone() };
        let mut simulated = self.send(&poll, &link.url)?;
        if is_running(&simulated) && !is_running(exchange) {
            self.mirror.sim.finish_operations_on(&link.resource);
            simulated = self.send(&poll, &link.url)?;
        } else if is_running(exchange) && !is_running(&simulated) {
            return skipped("cannot be seeded: an earlier answer showed the resource ready while this operation ran");
        }
        Ok(verdict(headers::differences(exchange, &simulated, self.keeps_retry_after), false))
    }

    fn replay_call(&mut self, exchange: &Exchange, url: &Url, model: Model) -> Result<Verdict> {
        let url = &in_group_of_answer(exchange, url);
        let mut exchange = exchange.clone();
        self.mirror.restore_groups_of_users(&mut exchange.response);
        let exchange = &exchange;
        let path = url.path();
        let resource = if shape(path).ends_with('*') { path } else { without_last_segment(path) };
        let is_seeded = match self.seed(exchange, url, resource)? {
            Ok(is_seeded) => is_seeded,
            Err(reason) => {
                self.note_unreplayed(exchange, url)?;
                return Ok(Verdict::Skipped(reason.into()));
            }
        };
        let simulated = self.send(exchange, url)?;
        let mut differences = headers::differences(exchange, &simulated, self.keeps_retry_after);
        if exchange.is_success() && simulated.is_success() {
            differences.extend(self.compare_documents(exchange, &simulated, url, model));
        }
        if exchange.is_success() {
            self.adopt_answer(exchange, &simulated, url, resource)?;
        } else if simulated.is_success() && exchange.method != "GET" {
            self.mirror.forget(top_level_id(resource));
        }
        Ok(verdict(differences, is_seeded))
    }

    fn seed(&mut self, exchange: &Exchange, url: &Url, resource: &str) -> Result<Seeded> {
        if exchange.is_throttled() {
            return Ok(Err("cannot be seeded: a request limit, which other clients spend too"));
        }
        if matches!(exchange.status, 401 | 403) || exchange.error_code() == "SubscriptionNotFound" {
            return Ok(Err("cannot be seeded: the rights of whoever made the recording"));
        }
        if exchange.status == 408 || exchange.status >= 500 {
            return Ok(Err("cannot be seeded: a fault within Azure"));
        }
        self.seed_group(exchange, url)?;
        let mirror = &mut self.mirror;
        Ok(match (exchange.method.as_str(), exchange.status) {
            _ if exchange.error_code() == "ResourceGroupNotFound" => Ok(true),
            (_, 404) => Ok(mirror.seed_absence(resource, exchange)),
            ("GET", 200) if kinds::is_list(exchange, url) => Ok(self.seed_list(exchange, url)?),
            ("GET", 200) if resource != url.path() => {
                mirror.ensure_exists(resource, json!({}));
                mirror.sim.import_instance_view(resource, exchange.response.clone());
                Ok(true)
            }
            ("GET", 200) => Ok(mirror.seed_document(&exchange.response)),
            ("GET", _) => {
                if top_level_id(resource) != url.path() && shape(url.path()).contains('*') {
                    mirror.ensure_exists(top_level_id(resource), json!({}));
                }
                Ok(false)
            }
            (_, ..300) => Ok(mirror.seed_accepted_write(resource, exchange)),
            _ => mirror.seed_refused_write(resource, exchange),
        })
    }

    /// Recordings leave the creation and deletion of groups out.
    fn seed_group(&mut self, exchange: &Exchange, url: &Url) -> Result<()> {
        let subscription = path::subscription(url.path());
        self.mirror.sim.add_group(subscription, "keeps-the-subscription");
        let Some(group) = path::group(url.path()) else { return Ok(()) };
        self.mirror.sim.add_group(subscription, group);
        if exchange.error_code() == "ResourceGroupNotFound" {
            let id = format!("/subscriptions/{subscription}/resourceGroups/{group}");
            let deletion = Exchange { method: "DELETE".into(), ..exchange.clone() };
            self.send(&deletion, &on_simulator(&format!("{id}?api-version=2021-04-01"))?)?;
            self.mirror.forget(&id);
        }
        Ok(())
    }

    /// Lists lag and are filtered by rights, so which resources a list has is always taken from the recording.
    fn seed_list(&mut self, exchange: &Exchange, url: &Url) -> Result<bool> {
        let path = url.path();
        let is_child_list = shape(path).contains('*');
        if is_child_list {
            self.mirror.ensure_exists(top_level_id(path), json!({}));
        }
        let listed = items(&exchange.response["value"]);
        let mut is_seeded = listed.is_empty();
        for item in listed {
            if is_flexible_stub(item) {
                self.mirror.seed_flexible_vm(top_level_id(path), item);
                is_seeded = true;
            } else {
                is_seeded |= self.mirror.seed_document(item);
            }
        }
        let listed_ids: HashSet<_> = listed.iter().map(lower_id).collect();
        for item in items(&self.send(exchange, url)?.response["value"]) {
            if !listed_ids.contains(&lower_id(item)) {
                let id = text(&item["id"]);
                let flexible_vm = format!("{}/virtualMachines/{}", parent_id(top_level_id(id)), last_segment(id));
                self.mirror.remove(if is_flexible_stub(item) { &flexible_vm } else { id });
                is_seeded = true;
            }
        }
        Ok(is_seeded)
    }

    fn compare_documents(&self, recorded: &Exchange, simulated: &Exchange, url: &Url, model: Model) -> Vec<String> {
        let nothing_shown = ShownFields::default();
        let comparison = Comparison {
            model,
            collection: &collection(url),
            shown: self.shown_fields.get(&api_version(url)).unwrap_or(&nothing_shown),
            known_values: &self.known_values,
        };
        if !kinds::is_list(recorded, url) {
            return comparison.differences(&recorded.response, &simulated.response);
        }
        let mut differences = Vec::new();
        for item in items(&recorded.response["value"]) {
            let item_name = text(&item["name"]);
            match items(&simulated.response["value"]).iter().find(|other| lower_id(other) == lower_id(item)) {
                Some(other) => {
                    let in_item = comparison.differences(item, other);
                    differences.extend(in_item.iter().map(|difference| format!("{item_name}{difference}")));
                }
                None => differences.push(format!("{item_name}: arm-sim does not list it")),
            }
        }
        differences
    }

    /// Goes on from Azure's answer, so that the simulator has the values that Azure chose, and one difference does not
    /// show again in every later exchange.
    fn adopt_answer(&mut self, recorded: &Exchange, simulated: &Exchange, url: &Url, resource: &str) -> Result<()> {
        if recorded.method != "GET" {
            self.note_poll_links(recorded, Some(simulated), resource)?;
        }
        match recorded.method.as_str() {
            "GET" if kinds::is_list(recorded, url) => {
                let has_models = !url.query_pairs().any(|(name, _)| name.eq_ignore_ascii_case("statusOnly"));
                for item in items(&recorded.response["value"]).iter().filter(|item| !is_flexible_stub(item)) {
                    self.mirror.adopt(item, false);
                    if !has_models {
                        self.mirror.forget(text(&item["id"]));
                    }
                }
            }
            "GET" => self.mirror.adopt(&recorded.response, false),
            "DELETE" => self.mirror.note_absent(resource),
            // The addresses that a migration gives its pools are those of NICs that the recording need not show.
            "POST" if shape(url.path()).ends_with("migratetoipbased") => self.mirror.forget(resource),
            _ => self.mirror.adopt_written(&recorded.response),
        }
        Ok(())
    }

    /// Makes a recorded request of the simulator, and gives the exchange with the simulator's answer.
    fn send(&self, exchange: &Exchange, url: &Url) -> Result<Exchange> {
        // The simulator's lists have one page here.
        let mut first_page = url.clone();
        let query = url.query_pairs().filter(|(name, _)| !name.eq_ignore_ascii_case("$skiptoken"));
        first_page.query_pairs_mut().clear().extend_pairs(query);
        let mut request = Request::builder().method(exchange.method.as_str()).uri(first_page.as_str());
        request = request.header("authorization", format!("Bearer {}", self.token));
        for (name, value) in &exchange.request_headers {
            request = request.header(name, value);
        }
        let request = request.body(Bytes::from(exchange.request.to_string()))?;
        // A replay sends in no time what was recorded over minutes.
        self.mirror.sim.reset_rate_limits();
        let response = self.mirror.sim.answer_now(&request, |_| None).1?;
        let headers = response.headers().iter();
        Ok(Exchange {
            status: response.status().as_u16(),
            headers: headers
                .map(|(name, value)| Ok((name.to_string(), value.to_str()?.into())))
                .collect::<Result<_>>()?,
            response: serde_json::from_slice(response.body()).unwrap_or_default(),
            ..exchange.clone()
        })
    }
}

fn verdict(differences: Vec<String>, seeded: bool) -> Verdict {
    if differences.is_empty() { Verdict::Agreed { seeded } } else { Verdict::Differs(differences) }
}

/// Recorders replace the name of the resource group, but miss it where Azure has put it in capitals. The URL then gets the
/// name that the answer's documents have.
fn in_group_of_answer(exchange: &Exchange, url: &Url) -> Url {
    let first_listed = &exchange.response["value"][0];
    let document = if first_listed.is_object() { first_listed } else { &exchange.response };
    let mut moved = url.clone();
    let Some(group) = path::group(url.path()) else { return moved };
    let respell = |text: &str, like: &Value| match path::group(like["id"].as_str().unwrap_or_default()) {
        Some(answered) if answered == answered.to_uppercase() => {
            text.replacen(&format!("/{group}/"), &format!("/{answered}/"), 1)
        }
        _ => text.to_owned(),
    };
    moved.set_path(&respell(url.path(), document));
    let filtered_set = &document["properties"]["virtualMachineScaleSet"];
    moved
        .query_pairs_mut()
        .clear()
        .extend_pairs(url.query_pairs().map(|(name, value)| (name, respell(&value, filtered_set))));
    moved
}

fn is_flexible_stub(item: &Value) -> bool {
    item["instanceId"].is_string() && item["properties"].is_null()
}

/// What identifies the link to an operation. Recordings drop the signature in the query.
fn link_key(url: &Url) -> String {
    format!("{} {}", url.path().to_lowercase(), client::is_location(url))
}

fn api_version(url: &Url) -> String {
    url.query_pairs().find(|(name, _)| name == "api-version").map(|(_, value)| value.into_owned()).unwrap_or_default()
}

/// The collection in which the documents of an answer lie.
fn collection(url: &Url) -> String {
    last_segment(shape(url.path()).trim_end_matches("/*")).to_owned()
}
