//! Reading only that part of an object which a program needs.

use std::{borrow::Cow, collections::BTreeMap, fmt::Debug, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

/// `name`, or `namespace/name`.
pub type ObjectKey = Arc<str>;

/// The part of an object that a program needs.
pub trait View: Debug + PartialEq + Send + Sync + 'static {
    /// The kind of object.
    type Of: Resource<DynamicType = ()>;
    /// The fields that are read. All others are skipped while the object is parsed.
    type Document: DeserializeOwned;

    /// Splits a document into the object's metadata and its view.
    fn split(document: Self::Document) -> (Meta, Self);
}

/// The metadata that views are made of.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Meta {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
}

/// An object as the API client reads it: its identity and its view.
#[derive(Debug)]
pub struct Slim<V> {
    meta: ObjectMeta,
    /// The part of the object that is kept.
    pub view: Arc<V>,
}

impl<V> Slim<V> {
    /// The object's resource version.
    pub fn version(&self) -> &str {
        self.meta.resource_version.as_deref().unwrap_or_default()
    }

    pub(super) fn uid(&self) -> &str {
        self.meta.uid.as_deref().unwrap_or_default()
    }

    pub(super) fn key(&self) -> ObjectKey {
        let name = self.meta.name.as_deref().unwrap_or_default();
        self.meta.namespace.as_ref().map_or_else(|| name.into(), |namespace| format!("{namespace}/{name}").into())
    }
}

impl<V> Clone for Slim<V> {
    fn clone(&self) -> Self {
        Self { meta: self.meta.clone(), view: Arc::clone(&self.view) }
    }
}

impl<'de, V: View> Deserialize<'de> for Slim<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (Meta { name, namespace, uid, resource_version, .. }, view) =
            V::split(V::Document::deserialize(deserializer)?);
        let meta = ObjectMeta {
            name: Some(name),
            namespace,
            uid: Some(uid),
            resource_version: Some(resource_version),
            ..Default::default()
        };
        Ok(Self { meta, view: Arc::new(view) })
    }
}

impl<V: View> Resource for Slim<V> {
    type DynamicType = ();
    type Scope = <V::Of as Resource>::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        V::Of::kind(&())
    }

    fn group(_: &()) -> Cow<'_, str> {
        V::Of::group(&())
    }

    fn version(_: &()) -> Cow<'_, str> {
        V::Of::version(&())
    }

    fn plural(_: &()) -> Cow<'_, str> {
        V::Of::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
