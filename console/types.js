// The shapes of the server's answers (see crates/api/control-api). Only the type checker reads this file.

/** @typedef {{version: string, server: string, routerUrl: string | null, managesTenants: boolean}} Session */
/** @typedef {{name: string, state: string, error: string | null}} Subscriber */
/** @typedef {{name: string, used: number, max: number | null}} Limit */
/** @typedef {{time: string, text: string, tookSeconds: number | null}} LifecycleEvent */
/**
 * @typedef {object} Tenant
 * @property {string} name
 * @property {string} phase
 * @property {string[]} sources
 * @property {Subscriber[]} subscribers
 * @property {Limit[]} limits
 * @property {string[]} hosts
 * @property {string[]} problems
 * @property {LifecycleEvent[]} events
 */

/** @typedef {{name: string, state: string, inFlight: number, ageSeconds: number}} Instance */
/** @typedef {{calls: number, errors: number, seconds: number, coldStarts: number}} Counts */
/** @typedef {Counts & {name: string, queued: number, instances: Instance[], problem: string | null}} FunctionActivity */
/** @typedef {{environment: string, warm: Instance[], starting: number, problem: string | null}} Pool */
/** @typedef {{functions: FunctionActivity[], pools: Pool[]}} Activity */

/** @typedef {{time: string, instance: string, text: string}} LogLine */
/** @typedef {{kind: string, name: string, health: "fine" | "notice" | "broken", detail: string, cure: string | null}} Link */
/** @typedef {{method: string, path: string, headers: string[][]}} Call */
/** @typedef {{status: number, headers: string[][], cause: string | null}} Answer */

/** @typedef {{type: string, status: string, reason: string, message: string}} Condition */
/** @typedef {{conditions?: Condition[], buildstatus?: string, buildlog?: string, lastUpdateTimestamp?: string}} Status */
/** @typedef {{name: string, spec: any, status: Status | null, isStopped?: boolean}} Resource A `fission.io` object; any field of its spec may be missing. */

/** @typedef {{session: Session, signal: AbortSignal}} Visit One stay on a page; `signal` aborts when it is left. */
/** @typedef {"good" | "warn" | "bad" | "idle" | "accent" | "teal"} Tone */

export {};
