/** The SDK's settings, from the options of `init` and the environment. */

import { hash } from "node:crypto";
import { homedir } from "node:os";
import path from "node:path";

import { warnOnce } from "./internal-errors.ts";
import * as validation from "./validation.ts";

const DEFAULT_URL = "http://127.0.0.1:8740";
const MAX_HOLD_OUTPUT_TOKENS = 1e9;
const INTEGRATION_NAMES = ["fetch", "dispatcher", "exit"] as const;

export type IntegrationName = (typeof INTEGRATION_NAMES)[number];

export interface InitOptions {
  /** The tracker's URL. Defaults to `RUNTAB_URL`. */
  url?: string;
  /** Defaults to `RUNTAB_API_KEY`. */
  apiKey?: string;
  /** Whether to make paid calls while the tracker's policy is unknown. Defaults to `RUNTAB_ON_OUTAGE`, or "stop". */
  onOutage?: "stop" | "continue";
  /** Whether to send inputs and outputs. Defaults to true. */
  captureContent?: boolean;
  /** Applied to each string of content, after secrets are masked. */
  mask?: (text: string) => string;
  maskPersonalData?: boolean;
  /** Tags for every run of the process, added to `RUNTAB_TAGS`. */
  tags?: validation.Tags;
  /** Holds this many output tokens in place of the maximum, so a budget can be exceeded. */
  holdOutputTokens?: number;
  /** Defaults to `RUNTAB_SPOOL_DIR`, or the user's state directory. */
  spoolDir?: string;
  /** The patches of the host to turn off. */
  disabledIntegrations?: readonly IntegrationName[];
}

const OPTION_NAMES = [
  "url",
  "apiKey",
  "onOutage",
  "captureContent",
  "mask",
  "maskPersonalData",
  "tags",
  "holdOutputTokens",
  "spoolDir",
  "disabledIntegrations",
] satisfies (keyof InitOptions)[];

export interface Config {
  /** Empty when no tracker is attached. */
  url: string;
  isUrlInvalid: boolean;
  apiKey: string;
  /** Owns the calls that are made outside any run. */
  defaultAgent: string;
  onOutage: "stop" | "continue";
  captureContent: boolean;
  mask?: (text: string) => string;
  maskPersonalData: boolean;
  tags: validation.TagMap;
  holdOutputTokens?: number;
  /** The spool directory of this URL and key, so that spooled steps reach only their own project. */
  projectDirectory: string;
  disabledIntegrations: ReadonlySet<string>;
}

/** Validates `options`, and fills in those that are missing from `environment`. */
export function buildConfig(options: InitOptions, environment: NodeJS.ProcessEnv): Config {
  validation.rejectUnknownOptions("init", options, OPTION_NAMES);
  function getSetting(name: "url" | "apiKey" | "onOutage" | "spoolDir", variable: string): string {
    const value: unknown = options[name] ?? "";
    if (typeof value !== "string") throw new TypeError(`${name} must be a string, not ${typeof value}.`);
    // Docker's --env-file keeps the quotes around a value.
    return (value || (environment[variable] ?? "")).trim().replace(/^["']|["']$/g, "");
  }

  const apiKey = getSetting("apiKey", "RUNTAB_API_KEY");
  const rawUrl = getSetting("url", "RUNTAB_URL") || (apiKey && DEFAULT_URL);
  const url = rawUrl && normalizeUrl(rawUrl);
  const onOutage = getSetting("onOutage", "RUNTAB_ON_OUTAGE").toLowerCase() || "stop";
  if (onOutage !== "stop" && onOutage !== "continue") {
    throw validation.buildTypeError("onOutage, or RUNTAB_ON_OUTAGE,", '"stop" or "continue"', onOutage);
  }
  const { captureContent = true, maskPersonalData = false, mask, disabledIntegrations = [] } = options;
  for (const [name, value] of Object.entries({ captureContent, maskPersonalData })) {
    if (typeof value !== "boolean") throw validation.buildTypeError(name, "true or false", value);
  }
  if (mask !== undefined && (typeof mask !== "function" || mask.constructor.name === "AsyncFunction")) {
    throw validation.buildTypeError("mask", "a synchronous function that takes and returns a string", mask);
  }
  if (!Array.isArray(disabledIntegrations) || !disabledIntegrations.every((name) => INTEGRATION_NAMES.includes(name))) {
    const expected = `an array of names among ${INTEGRATION_NAMES.join(", ")}`;
    throw validation.buildTypeError("disabledIntegrations", expected, disabledIntegrations);
  }
  const environmentTags = (environment.RUNTAB_TAGS ?? "").split(",").map((tag) => tag.replace(/^([^:=]*)=/, "$1:"));
  const spoolDirectory = getSetting("spoolDir", "RUNTAB_SPOOL_DIR") || getDefaultSpoolDirectory(environment);
  return {
    url,
    isUrlInvalid: Boolean(rawUrl) && !url,
    apiKey,
    defaultAgent: getDefaultAgent(environment),
    onOutage,
    captureContent,
    mask,
    maskPersonalData,
    tags: validation.mergeTags(validation.mergeTags(new Map(), environmentTags), options.tags),
    holdOutputTokens: validation.parseCount("holdOutputTokens", options.holdOutputTokens, 1, MAX_HOLD_OUTPUT_TOKENS),
    projectDirectory: path.resolve(spoolDirectory, "node", hash("sha256", `${url} ${apiKey}`).slice(0, 32)),
    disabledIntegrations: new Set(disabledIntegrations),
  };
}

/** For an invalid URL, warns and returns "", so that the host still starts. */
function normalizeUrl(text: string): string {
  const url = URL.parse(text.includes("://") ? text : `http://${text}`);
  if (url && /^https?:$/.test(url.protocol)) return url.origin + url.pathname.replace(/(\/api\/v1)?\/*$/, "");
  warnOnce("runtab cannot use RUNTAB_URL, which must have the form http://host:port, so nothing is sent.");
  return "";
}

function getDefaultAgent(environment: NodeJS.ProcessEnv): string {
  const candidates = [environment.RUNTAB_AGENT, environment.OTEL_SERVICE_NAME, path.parse(process.argv[1] ?? "").name];
  return candidates.map((name) => validation.normalizeName(name ?? "")).find(Boolean) ?? "node";
}

function getDefaultSpoolDirectory(environment: NodeJS.ProcessEnv): string {
  try {
    return path.join(environment.XDG_STATE_HOME || path.join(homedir(), ".local", "state"), "runtab", "spool");
  } catch {
    return "runtab-spool"; // the user has no home directory
  }
}
