//! Models that write back what they read.
//!
//! A PUT replaces a whole document, so a field that a model dropped would be erased from Azure. Each model keeps the
//! text of the fields that it does not know, and remembers which known ones were absent, null or empty. Any field may
//! be absent.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Serialize, de::MapAccess, ser::SerializeMap};
use serde_json::value::RawValue;

use crate::{
    Etag, Name, Precondition, ResourceId,
    sharing::{self, Share},
};

/// A key, and its value as JSON.
type UnknownField = (Box<str>, Box<RawValue>);

/// What a model read besides the values of its fields.
#[derive(Clone, Debug, Default)]
pub struct Extra {
    unknown: Option<Arc<Vec<UnknownField>>>,
    /// One bit for each known field, in the order of declaration.
    present: u32,
    null: u32,
}

impl PartialEq for Extra {
    fn eq(&self, other: &Self) -> bool {
        fn text((key, value): &UnknownField) -> (&str, &str) {
            (key, value.get())
        }
        self.unknown().iter().map(text).eq(other.unknown().iter().map(text))
    }
}

impl Share for Extra {
    fn share_with(&mut self, earlier: &Self) {
        if self == earlier {
            self.unknown.clone_from(&earlier.unknown);
        }
    }
}

impl Extra {
    fn unknown(&self) -> &[UnknownField] {
        self.unknown.as_deref().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn read_known<'de, T, A>(&mut self, index: u32, field: &mut T, map: &mut A) -> Result<(), A::Error>
    where
        T: Field + serde::Deserialize<'de>,
        A: MapAccess<'de>,
    {
        match map.next_value()? {
            Some(value) => {
                *field = value;
                field.compact();
                self.present |= 1 << index;
            }
            None => self.null |= 1 << index,
        }
        Ok(())
    }

    pub(crate) fn read_unknown<'de, A: MapAccess<'de>>(&mut self, key: String, map: &mut A) -> Result<(), A::Error> {
        let unknown = Arc::make_mut(self.unknown.get_or_insert_default());
        unknown.reserve_exact(1);
        unknown.push((key.into(), map.next_value()?));
        Ok(())
    }

    pub(crate) fn write_known<T, M>(&self, index: u32, key: &str, field: &T, map: &mut M) -> Result<(), M::Error>
    where
        T: Field + Serialize,
        M: SerializeMap,
    {
        if !field.is_unset() || (self.present & 1 << index != 0 && !T::OPTIONAL) {
            map.serialize_entry(key, field)
        } else if self.null & 1 << index != 0 {
            map.serialize_entry(key, &())
        } else {
            Ok(())
        }
    }

    pub(crate) fn write_unknown<M: SerializeMap>(&self, map: &mut M) -> Result<(), M::Error> {
        self.unknown().iter().try_for_each(|(key, value)| map.serialize_entry(key, value))
    }

    /// Has empty lists left out when the model is written, even those that were read as `[]`.
    pub fn omit_empty_fields(&mut self) {
        self.present = 0;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unknown.is_none() && self.present == 0 && self.null == 0
    }
}

/// The type of a model's field. An unset one is written only if it was read.
pub trait Field: Default {
    /// Whether unset means absent, and not empty.
    const OPTIONAL: bool = false;

    /// Whether the field holds nothing.
    fn is_unset(&self) -> bool;

    /// Frees what a value that has just been read does not need.
    fn compact(&mut self) {}
}

impl<T> Field for Option<T> {
    const OPTIONAL: bool = true;

    fn is_unset(&self) -> bool {
        self.is_none()
    }
}

impl<T: Share> Field for Vec<T> {
    fn is_unset(&self) -> bool {
        self.is_empty()
    }

    fn compact(&mut self) {
        sharing::compact(self);
    }
}

impl Field for Tags {
    fn is_unset(&self) -> bool {
        self.is_empty()
    }
}

impl Field for Name {
    fn is_unset(&self) -> bool {
        self.as_str().is_empty()
    }
}

impl Field for ResourceId {
    fn is_unset(&self) -> bool {
        self.as_str().is_empty()
    }
}

/// Declares models. Each field is given with its key in JSON, which is also its documentation.
macro_rules! models {
    ($(
        $(#[$meta:meta])*
        $name:ident $(<$param:ident>)? { $($(#[$field_meta:meta])* $key:literal => $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name $(<$param>)? {
            $(#[doc = concat!("`", $key, "`.")] $(#[$field_meta])* pub $field: $type,)*
            /// The fields that this model does not know.
            pub extra: $crate::Extra,
        }

        const _: () = {
            use serde::{de, ser::SerializeMap};
            use $crate::{model::Field, sharing::Share};

            #[allow(non_camel_case_types)]
            enum Index { $($field,)* }

            impl $(<$param: Field>)? Field for $name $(<$param>)? {
                fn is_unset(&self) -> bool {
                    self.extra.is_empty() $(&& self.$field.is_unset())*
                }
            }

            impl $(<$param: Share>)? Share for $name $(<$param>)? {
                fn share_with(&mut self, earlier: &Self) {
                    $(self.$field.share_with(&earlier.$field);)*
                    self.extra.share_with(&earlier.extra);
                }
            }

            impl $(<$param: Field + serde::Serialize>)? serde::Serialize for $name $(<$param>)? {
                fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    let mut map = serializer.serialize_map(None)?;
                    $(self.extra.write_known(Index::$field as u32, $key, &self.$field, &mut map)?;)*
                    self.extra.write_unknown(&mut map)?;
                    map.end()
                }
            }

            struct Filler $(<$param>)? ($name $(<$param>)?);

            impl<'de $(, $param: Field + serde::Deserialize<'de>)?> de::Visitor<'de> for Filler $(<$param>)? {
                type Value = $name $(<$param>)?;

                fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.write_str("an object")
                }

                fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                    let mut model = self.0;
                    while let Some(key) = map.next_key::<String>()? {
                        $(if key.eq_ignore_ascii_case($key) {
                            model.extra.read_known(Index::$field as u32, &mut model.$field, &mut map)?;
                        } else)* {
                            model.extra.read_unknown(key, &mut map)?;
                        }
                    }
                    Ok(model)
                }
            }

            impl<'de $(, $param: Field + serde::Deserialize<'de>)?> serde::Deserialize<'de> for $name $(<$param>)? {
                fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    deserializer.deserialize_map(Filler(Self::default()))
                }
            }
        };
    )*};
}

/// The availability zones of a resource, such as `1`. Azure gives `[null]` for some VMs that are in none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Zones {
    names: Vec<String>,
    nulls: usize,
}

impl std::ops::Deref for Zones {
    type Target = Vec<String>;

    fn deref(&self) -> &Vec<String> {
        &self.names
    }
}

impl From<Vec<String>> for Zones {
    fn from(names: Vec<String>) -> Self {
        Self { names, nulls: 0 }
    }
}

impl From<Zones> for Vec<String> {
    fn from(zones: Zones) -> Self {
        zones.names
    }
}

impl Field for Zones {
    fn is_unset(&self) -> bool {
        self.names.is_empty() && self.nulls == 0
    }
}

impl Serialize for Zones {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.names.iter().map(Some).chain(std::iter::repeat_n(None, self.nulls)))
    }
}

impl<'de> serde::Deserialize<'de> for Zones {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries = Vec::<Option<String>>::deserialize(deserializer)?;
        let nulls = entries.iter().filter(|entry| entry.is_none()).count();
        Ok(Self { names: entries.into_iter().flatten().collect(), nulls })
    }
}

/// A resource's tags. Azure compares their keys without case.
pub type Tags = BTreeMap<Name, Option<String>>;

models! {
    /// A resource, with the properties `P` of its kind.
    Resource<P> {
        "id" => id: ResourceId,
        "name" => name: Name,
        "etag" => etag: Option<Etag>,
        "location" => location: Name,
        "extendedLocation" => extended_location: Option<ExtendedLocation>,
        "zones" => zones: Zones,
        "sku" => sku: Sku,
        "tags" => tags: Tags,
        "properties" => properties: P,
    }

    /// A named part of a resource, such as a rule of a load balancer.
    Child<P> {
        "id" => id: ResourceId,
        "name" => name: Name,
        "etag" => etag: Option<Etag>,
        "zones" => zones: Vec<String>,
        "properties" => properties: P,
    }

    /// A reference to another resource.
    SubResource {
        "id" => id: ResourceId,
    }

    /// A resource's size or tier.
    Sku {
        "name" => name: Name,
        "capacity" => capacity: Option<i64>,
    }

    /// An edge zone.
    ExtendedLocation {
        "name" => name: Name,
        "type" => kind: Name,
    }
}

impl<P> Resource<P> {
    /// The condition for writing this document: that nobody has changed the resource since it was read.
    pub fn unchanged(&self) -> Precondition {
        self.etag.clone().map_or(Precondition::None, Precondition::Unchanged)
    }

    /// The value of a tag.
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.iter().find(|(held, _)| **held == *key).map(|(_, value)| value.as_deref().unwrap_or_default())
    }
}

impl<P> Child<P> {
    /// The condition for writing this document: that nobody has changed its parent since it was read.
    pub fn unchanged(&self) -> Precondition {
        self.etag.clone().map_or(Precondition::None, Precondition::Unchanged)
    }
}

impl<P: Default> Child<P> {
    /// A new part.
    pub fn new(name: impl Into<Name>, properties: P) -> Self {
        Self { name: name.into(), properties, ..Self::default() }
    }
}

impl From<ResourceId> for SubResource {
    fn from(id: ResourceId) -> Self {
        Self { id, ..Self::default() }
    }
}

impl Sku {
    /// The SKU of this name.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}
