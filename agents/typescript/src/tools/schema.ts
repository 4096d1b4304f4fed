/** The JSON Schema of a tool's parameters, and validation against it. */

import { Validator } from "@cfworker/json-schema";

import { isObject, type JsonObject } from "../json.ts";
import { buildTypeError } from "../validation.ts";

declare const inputType: unique symbol;

/** A JSON Schema of an object. `Input` is the type of a value that has been validated against it. */
export type ToolParameters<Input = unknown> = JsonObject & { readonly [inputType]?: Input };

export type ValidationResult = { value: unknown; issues?: undefined } | { issues: string[] };

interface StandardIssue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type StandardResult<Output> =
  | { readonly value: Output; readonly issues?: undefined }
  | { issues: readonly StandardIssue[] };

/** The Standard Schema interface of Zod 4, which spares this package a dependency on it. */
interface ZodSchema<Output> {
  readonly "~standard": {
    readonly validate: (value: unknown) => StandardResult<Output> | Promise<StandardResult<Output>>;
    readonly jsonSchema: { readonly input: (options: { target: "draft-2020-12" }) => JsonObject };
  };
}

const zodSchemas = new WeakMap<object, ZodSchema<unknown>>();

/** Converts a Zod object schema to a JSON Schema. Dispatch also applies its defaults, refinements and transforms. */
export function zodToToolParameters<Input>(schema: ZodSchema<Input>): ToolParameters<Input> {
  const converter = schema?.["~standard"]?.jsonSchema;
  if (!converter) throw buildTypeError("schema", "a schema of Zod 4.2 or later", schema);
  const { $schema: _, ...parameters } = converter.input({ target: "draft-2020-12" });
  if (parameters.type !== "object") throw buildTypeError("The type of schema", '"object"', parameters.type);
  zodSchemas.set(parameters, schema);
  return parameters;
}

/** Returns the function that validates a model's arguments against `parameters`. */
export function createValidator(parameters: ToolParameters): (value: unknown) => Promise<ValidationResult> {
  if (!isObject(parameters) || parameters.type !== "object" || "safeParse" in parameters) {
    const expected = 'a JSON Schema whose type is "object", or the result of zodToToolParameters';
    throw buildTypeError("parameters", expected, parameters);
  }
  const zodSchema = zodSchemas.get(parameters);
  if (zodSchema) {
    return async (value) => {
      const result = await zodSchema["~standard"].validate(value);
      return result.issues ? { issues: result.issues.map(formatZodIssue) } : result;
    };
  }
  const validator = new Validator(structuredClone(parameters), { defaultDraft: "2020-12", shortCircuit: false });
  return async (value) => {
    const { valid, errors } = validator.validate(value);
    if (valid) return { value };
    // An applicator's error only says that one of its subschemas has an error.
    const leafErrors = errors.filter((error) => !["properties", "items", "$ref", "false"].includes(error.keyword));
    const issues = (leafErrors.length ? leafErrors : errors).map(({ instanceLocation, error }) =>
      formatIssue(instanceLocation.split("/").slice(1), error),
    );
    return { issues };
  };
}

function formatZodIssue({ path = [], message }: StandardIssue): string {
  const keys = path.map((segment) => String(typeof segment === "object" ? segment.key : segment));
  return formatIssue(keys, message);
}

function formatIssue(path: string[], message: string): string {
  return path.length ? `${path.join(".")}: ${message}` : message;
}
