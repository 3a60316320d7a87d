//! The verbs.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::Method;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use url::Url;

use crate::{
    ApiProfile, Budget, Call, Ceiling, Cloud, Credential, Error, Kind, Missing, Observer, Operation, Precondition,
    Result, Retry, SecondTenant, Target, Transport, WriteGate,
    cloud::with_segments,
    pipeline::{Outgoing, Pipeline},
    route::Route,
};

/// Ends a list whose links go round in a circle.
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
    /// What may forbid writes.
    pub write_gate: Option<Arc<dyn WriteGate>>,
    /// What hears of every request.
    pub observer: Option<Arc<dyn Observer>>,
    /// With one, no write is sent: it is recorded there.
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

impl Client {
    /// A client. It makes no request until it is used.
    pub fn new(settings: Settings) -> Self {
        Self { pipeline: Arc::new(Pipeline::new(settings)) }
    }

    /// Reads one resource.
    pub async fn get<T: DeserializeOwned>(&self, target: impl Into<Target>, call: &Call) -> Result<T> {
        let target = target.into();
        let Some(dry_run) = &self.pipeline.settings.dry_run else { return self.fetch(target, call).await };
        if let Some(rehearsed) = dry_run.answer(&target.path) {
            return parse(&encode(&rehearsed?)?);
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
        keep: impl FnMut(T) -> Option<U>,
    ) -> Result<Vec<U>> {
        let target = target.into();
        let path = target.path.clone();
        let listed = self.pages(target, call, keep).await;
        match &self.pipeline.settings.dry_run {
            Some(dry_run) => dry_run.note_read(path, listed),
            None => listed,
        }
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
            let page: Page<'_> = parse(response.body())?;
            for item in page.value.unwrap_or_default() {
                kept.extend(keep(parse(item.get().as_bytes())?));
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
        self.write(Method::PUT, target.into(), encode(body)?, precondition, call).await
    }

    /// Changes a resource by JSON merge patch.
    pub async fn patch(
        &self,
        target: impl Into<Target>,
        body: &impl Serialize,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        self.write(Method::PATCH, target.into(), encode(body)?, precondition, call).await
    }

    /// Deletes a resource. Azure accepts the deletion of one that does not exist.
    pub async fn delete(
        &self,
        target: impl Into<Target>,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        self.write(Method::DELETE, target.into(), Bytes::new(), precondition, call).await
    }

    /// Calls an action, which is the last segment of `target`.
    pub async fn post(&self, target: impl Into<Target>, body: &impl Serialize, call: &Call) -> Result<Operation> {
        self.write(Method::POST, target.into(), encode(body)?, Precondition::None, call).await
    }

    /// Runs an action that answers at once, with a body.
    pub async fn ask<T: DeserializeOwned>(&self, target: impl Into<Target>, call: &Call) -> Result<T> {
        let (route, url) = self.locate(Method::POST, target.into()).await?;
        let outgoing =
            Outgoing { route: &route, url: &url, body: Bytes::new(), precondition: Precondition::None, call };
        parse(self.pipeline.send(outgoing).await?.body())
    }

    /// Which API versions it speaks.
    pub fn profile(&self) -> crate::ApiProfile {
        self.pipeline.settings.profile
    }

    async fn write(
        &self,
        method: Method,
        target: Target,
        body: Bytes,
        precondition: Precondition,
        call: &Call,
    ) -> Result<Operation> {
        let (route, url) = self.locate(method, target).await?;
        let response = match &self.pipeline.settings.dry_run {
            Some(dry_run) => {
                let read = async |id: crate::ResourceId| self.fetch(id.into(), call).await;
                Box::pin(dry_run.write(&route, &body, call, read)).await?;
                http::Response::new(Bytes::new())
            }
            None => self.pipeline.send(Outgoing { route: &route, url: &url, body, precondition, call }).await?,
        };
        Ok(Operation::new(Arc::clone(&self.pipeline), route, url, call.clone(), &response))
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

fn encode(body: &impl Serialize) -> Result<Bytes> {
    serde_json::to_vec(body).map(Bytes::from).map_err(|error| Error::Invalid(error.to_string().into()))
}

/// The error gives the place alone: serde would quote the value, and documents can hold secrets.
pub(crate) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).map_err(|error| {
        let what = if error.is_data() { "a field of an unexpected type" } else { "not JSON" };
        Error::Malformed(format!("{what} at line {}, column {}", error.line(), error.column()).into())
    })
}
