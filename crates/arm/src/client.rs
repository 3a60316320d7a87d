//! The client: get, list, put, patch, delete and post, for any resource.

use std::{borrow::Cow, collections::HashMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::Method;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use url::Url;

use crate::{
    ApiProfile, Budget, Call, Ceiling, Cloud, Credential, Error, Kind, Missing, Observer, Operation, Precondition,
    ResourceId, Result, Retry, SecondTenant, Target, Transport, WriteGate,
    cloud::with_segments,
    diff,
    pipeline::{Outgoing, Pipeline},
    route::Route,
};

/// Ends a list whose `nextLink`s form a cycle.
const MAX_PAGES: usize = 5000;

/// How a [`Client`] is set up.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Which Azure to call.
    pub cloud: Cloud,
    /// Who signs in.
    pub credential: Credential,
    /// What carries the requests.
    pub transport: Transport,
    /// The budget to draw on. By default, a new one.
    pub budget: Budget,
    /// The user's own limits.
    pub ceilings: HashMap<Kind, Ceiling>,
    /// How failed calls are repeated.
    pub retry: Retry,
    /// The least time between polls of an operation, whatever Azure suggests.
    pub min_poll_interval: Duration,
    /// The API versions.
    pub profile: ApiProfile,
    /// The `User-Agent`.
    pub user_agent: String,
    /// A subscription in another tenant.
    pub second_tenant: Option<SecondTenant>,
    /// Asked before each write, which it can forbid.
    pub write_gate: Option<Arc<dyn WriteGate>>,
    /// Told of every request, for metrics.
    pub observer: Option<Arc<dyn Observer>>,
    /// If set, writes are recorded here and not sent.
    pub dry_run: Option<crate::DryRun>,
}

impl Settings {
    /// The default settings for a cloud.
    pub fn new(cloud: Cloud, credential: Credential, transport: Transport) -> Self {
        Self {
            cloud,
            credential,
            transport,
            budget: Budget::default(),
            ceilings: HashMap::new(),
            retry: Retry::default(),
            min_poll_interval: Duration::from_secs(1),
            profile: ApiProfile::Current,
            user_agent: concat!("azure-ccm/", env!("CARGO_PKG_VERSION")).into(),
            second_tenant: None,
            write_gate: None,
            observer: None,
            dry_run: None,
        }
    }
}

/// A client for every kind of resource, in every subscription. Clones share their tokens and budget.
#[derive(Clone)]
pub struct Client {
    pipeline: Arc<Pipeline>,
}

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    value: Option<Vec<&'a RawValue>>,
    #[serde(rename = "nextLink")]
    next_link: Option<String>,
}

/// The content of a write.
struct Write {
    body: String,
    precondition: Precondition,
    /// The fields that change, for the audit log, if they are known.
    fields: Option<String>,
}

impl Write {
    /// A write whose body has only the fields that it sets.
    fn partial(body: &impl Serialize, precondition: Precondition) -> Result<Self> {
        let body = encode(body)?;
        Ok(Self { fields: Some(diff::summary(diff::NULL, &body)), body, precondition })
    }
}

impl Client {
    /// Makes a client. No request is sent until the first call.
    pub fn new(settings: Settings) -> Self {
        Self { pipeline: Arc::new(Pipeline::new(settings)) }
    }

    /// Whether writes are only recorded.
    pub fn is_dry_run(&self) -> bool {
        self.pipeline.settings.dry_run.is_some()
    }

    /// Reads one resource.
    pub async fn get<T: DeserializeOwned>(&self, target: impl Into<Target>, call: &Call) -> Result<T> {
        let target = target.into();
        let Some(dry_run) = &self.pipeline.settings.dry_run else { return self.fetch(target, call).await };
        if let Some(recorded) = dry_run.answer(&target.path) {
            return parse_text(&recorded?.to_string());
        }
        let path = target.path.clone();
        dry_run.note_read(path, self.fetch(target, call).await)
    }

    async fn fetch<T: DeserializeOwned>(&self, target: Target, call: &Call) -> Result<T> {
        let (route, url) = self.locate(Method::GET, target).await?;
        parse(self.pipeline.send(Outgoing::read(&route, &url, call)).await?.body())
    }

    /// Reads one resource, or gives `None` if Azure says that it or its parent does not exist.
    pub async fn find<T: DeserializeOwned>(&self, target: impl Into<Target>, call: &Call) -> Result<Option<T>> {
        match self.get(target, call).await {
            Err(error) if error.missing() == Some(Missing::Resource) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Reads every page of a list. Each item passes through `keep` as it is read, so that large documents need not be
    /// held. Azure leaves out what is new and what the identity may not read, so absence from a list proves nothing.
    pub async fn list<T: DeserializeOwned, U>(
        &self,
        target: impl Into<Target>,
        call: &Call,
        mut keep: impl FnMut(T) -> Option<U>,
    ) -> Result<Vec<U>> {
        let target = target.into();
        let Some(dry_run) = &self.pipeline.settings.dry_run else { return self.pages(target, call, keep).await };
        let path = target.path.clone();
        let written = dry_run.answers_within(&path);
        if written.is_empty() {
            return dry_run.note_read(path, self.pages(target, call, keep).await);
        }
        let is_unwritten =
            |item: &Value| ResourceId::deserialize(&item["id"]).is_ok_and(|id| !written.contains_key(&id));
        let mut items = dry_run.note_read(path, self.pages(target, call, Some::<Value>).await)?;
        items.retain(is_unwritten);
        let mut kept = Vec::new();
        for item in items.iter().chain(written.values().flatten()) {
            kept.extend(keep(parse_text(&item.to_string())?));
        }
        Ok(kept)
    }

    async fn pages<T: DeserializeOwned, U>(
        &self,
        target: Target,
        call: &Call,
        mut keep: impl FnMut(T) -> Option<U>,
    ) -> Result<Vec<U>> {
        let (route, mut url) = self.locate(Method::GET, target).await?;
        let mut kept = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = self.pipeline.send(Outgoing::read(&route, &url, call)).await?;
            let text = decode(response.body())?;
            let page: Page<'_> = parse_text(&text)?;
            for item in page.value.unwrap_or_default() {
                kept.extend(keep(parse_text(item.get())?));
            }
            match page.next_link.filter(|link| !link.is_empty()) {
                None => return Ok(kept),
                Some(link) => match self.pipeline.trusted(&link).await? {
                    next if next == url => break,
                    next => url = next,
                },
            }
        }
        Err(Error::Malformed("a list does not end".into()))
    }

    /// Creates or replaces a resource.
    pub async fn put(
        &self,
        target: impl Into<Target>,
        body: &impl Serialize,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        let body = encode(body)?;
        let fields = (precondition == Precondition::Absent).then(|| diff::summary(diff::NULL, &body));
        self.write(Method::PUT, target.into(), Write { body, precondition, fields }, call).await
    }

    /// Replaces a resource that was read as `before`. This is [`Client::put`], with the fields that change in the audit log.
    pub async fn replace<T: Serialize>(
        &self,
        target: impl Into<Target>,
        before: &T,
        after: &T,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        let body = encode(after)?;
        let fields = Some(diff::summary(&encode(before)?, &body));
        self.write(Method::PUT, target.into(), Write { body, precondition, fields }, call).await
    }

    /// Changes a resource by JSON merge patch.
    pub async fn patch(
        &self,
        target: impl Into<Target>,
        body: &impl Serialize,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        self.write(Method::PATCH, target.into(), Write::partial(body, precondition)?, call).await
    }

    /// Deletes a resource. Azure accepts the deletion of one that does not exist.
    pub async fn delete(
        &self,
        target: impl Into<Target>,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        self.write(Method::DELETE, target.into(), Write { body: String::new(), precondition, fields: None }, call).await
    }

    /// Calls an action, which is the last segment of `target`.
    pub async fn post(&self, target: impl Into<Target>, body: &impl Serialize, call: &Call) -> Result<Operation> {
        self.write(Method::POST, target.into(), Write::partial(body, Precondition::None)?, call).await
    }

    /// Runs an action that answers at once, with a body.
    pub async fn ask<T: DeserializeOwned>(&self, target: impl Into<Target>, call: &Call) -> Result<T> {
        let (route, url) = self.locate(Method::POST, target.into()).await?;
        parse(self.pipeline.send(Outgoing::read(&route, &url, call)).await?.body())
    }

    /// The API versions that this client asks for.
    pub fn profile(&self) -> crate::ApiProfile {
        self.pipeline.settings.profile
    }

    async fn write(
        &self,
        method: Method,
        target: Target,
        Write { body, precondition, fields }: Write,
        call: &Call,
    ) -> Result<Operation> {
        let (route, url) = self.locate(method, target).await?;
        let response = match &self.pipeline.settings.dry_run {
            Some(dry_run) => {
                let read = async |id: ResourceId| self.fetch(id.into(), call).await;
                Box::pin(dry_run.write(&route, body.as_bytes(), call, read)).await?;
                http::Response::new(Bytes::new())
            }
            None => {
                self.pipeline
                    .send(Outgoing {
                        route: &route,
                        url: &url,
                        body: body.into(),
                        precondition: precondition.clone(),
                        fields,
                        call,
                    })
                    .await?
            }
        };
        Ok(Operation::new(Arc::clone(&self.pipeline), route, url, precondition, call.clone(), &response))
    }

    async fn locate(&self, method: Method, Target { path, query }: Target) -> Result<(Route, Url)> {
        if !path.is_addressable() {
            return Err(Error::Invalid(format!("{path:?} is not the path of a resource").into()));
        }
        let route = Route::new(method, &path);
        let mut url = with_segments(&self.pipeline.endpoints().await?.resource_manager, path.segments());
        if query.iter().all(|(key, _)| *key != "api-version") {
            url.query_pairs_mut().append_pair("api-version", route.api_version(self.pipeline.settings.profile));
        }
        url.query_pairs_mut().extend_pairs(query);
        // Form encoding writes a space as a plus, which not every reader of a query takes for one.
        let query = url.query().map(|query| query.replace('+', "%20"));
        url.set_query(query.as_deref());
        Ok((route, url))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("cloud", &self.pipeline.settings.cloud).finish_non_exhaustive()
    }
}

fn encode(body: &impl Serialize) -> Result<String> {
    let mut text = serde_json::to_string(body).map_err(|error| Error::Invalid(error.to_string().into()))?;
    // A load balancer's body has megabytes, and is held until Azure has answered.
    text.shrink_to_fit();
    Ok(text)
}

fn decode(body: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(body);
    if is_malformed { Err(Error::Malformed("not text".into())) } else { Ok(text) }
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    parse_text(&decode(body)?)
}

/// The error gives only the position: serde's own message would quote the value, and documents can hold secrets.
fn parse_text<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let what = if error.is_data() { "a field of an unexpected type" } else { "not JSON" };
        Error::Malformed(format!("{what} at line {}, column {}", error.line(), error.column()).into())
    })
}
