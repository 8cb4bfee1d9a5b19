// Opens /clickhouse with the options of Grafana's ClickHouse plugin, and prints each query's rows as a line of JSON.
package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"os"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
)

func read(db *sql.DB, query string) (found [][]any, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if query == "ping" {
		return nil, db.PingContext(ctx)
	}
	rows, err := db.QueryContext(clickhouse.Context(ctx), query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	columns, _ := rows.ColumnTypes()
	for rows.Next() {
		row := make([]any, len(columns))
		for at := range row {
			row[at] = new(any)
		}
		if err := rows.Scan(row...); err != nil {
			return nil, err
		}
		found = append(found, row)
	}
	return found, rows.Err()
}

// Arguments: the address, the token, the compression and the queries.
func main() {
	methods := map[string]clickhouse.CompressionMethod{"gzip": clickhouse.CompressionGZIP, "lz4": clickhouse.CompressionLZ4}
	db := clickhouse.OpenDB(&clickhouse.Options{
		Addr:        []string{os.Args[1]},
		Auth:        clickhouse.Auth{Username: "grafana", Password: os.Args[2]},
		Compression: &clickhouse.Compression{Method: methods[os.Args[3]]},
		HttpUrlPath: "clickhouse",
		Protocol:    clickhouse.HTTP,
		Settings:    clickhouse.Settings{"limit": 1000000},
	})
	for _, query := range os.Args[4:] {
		if rows, err := read(db, query); err != nil {
			json.NewEncoder(os.Stdout).Encode(err.Error())
		} else {
			json.NewEncoder(os.Stdout).Encode(rows)
		}
	}
}
